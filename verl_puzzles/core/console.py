"""Terminal output: text, tables, progress, and redirecting a library's output to a log."""

import os
import sys
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from data_builders.errors import UserError

PROGRESS_INTERVAL_SECONDS = 30
PIPE_WIDTH = 160
SHOWN_CHARACTERS = 48
STDOUT, STDERR = 1, 2


def escape_control_characters(text: str) -> str:
    """Return `text` with its control characters escaped, so that it cannot send commands to the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def track_progress[Item](
    items: Iterable[Item], label: str, total: int, console: Console, unit: str = "completions"
) -> Iterator[Item]:
    """Yield `items`, showing `label` and the count of `total` `unit` on `console`: a bar, or lines in a pipe."""
    if console.is_terminal:
        yield from track(items, label, total=total, console=console)
        return
    start_time = last_print_time = time.monotonic()
    for count, item in enumerate(items, start=1):
        if count == total or time.monotonic() - last_print_time > PROGRESS_INTERVAL_SECONDS:
            last_print_time = time.monotonic()
            console.print(f"{label}: {count:,} of {total:,} {unit} in {last_print_time - start_time:.0f} s")
        yield item


def print_text(text: str) -> None:
    """Print `text` as one line, with control characters escaped."""
    print(escape_control_characters(text), flush=True)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print `rows` under `headings`, with control characters escaped."""
    columns = (Column(escape_control_characters(heading), overflow="fold") for heading in headings)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(escape_control_characters, row))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    console.print(table)
    console.line()


@contextmanager
def redirect_output(log_file: Path) -> Iterator[Console]:
    """Append everything printed in the block to `log_file`. Yields a console on the original stderr.

    The file descriptors are replaced, so native libraries and child processes are redirected too.
    """
    log_file.parent.mkdir(parents=True, exist_ok=True)
    with (
        log_file.open("a", encoding="utf-8") as log,
        os.fdopen(os.dup(STDOUT), "w") as stdout,
        os.fdopen(os.dup(STDERR), "w") as stderr,
    ):
        _replace_output_descriptors(log.fileno(), log.fileno())
        try:
            yield Console(file=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
        except UserError as error:
            traceback.print_exc(file=log)
            raise UserError(f"{error} (Log: {log_file})") from error
        finally:
            _replace_output_descriptors(stdout.fileno(), stderr.fileno())


def _replace_output_descriptors(stdout: int, stderr: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os.dup2(stdout, STDOUT)
    os.dup2(stderr, STDERR)


def describe_differences(a: Mapping[str, Any], b: Mapping[str, Any], names: Iterable[str] | None = None) -> str:
    """Return how `a` and `b` differ in `names` (default: all keys), as "seed (0 against 1)", or "" if equal."""
    return ", ".join(
        f"{name} ({_format_value_pair(a.get(name), b.get(name))})"
        for name in ({**a, **b} if names is None else names)
        if a.get(name) != b.get(name)
    )


def _format_value_pair(a: Any, b: Any) -> str:
    texts = ["not set" if value is None else repr(value) for value in (a, b)]
    first_change = next((index for index, pair in enumerate(zip(*texts, strict=False)) if pair[0] != pair[1]), 0)
    start = 0 if max(map(len, texts)) <= SHOWN_CHARACTERS else max(0, first_change - SHOWN_CHARACTERS // 4)
    end = start + SHOWN_CHARACTERS
    return " against ".join("..." * (start > 0) + text[start:end] + "..." * (len(text) > end) for text in texts)
