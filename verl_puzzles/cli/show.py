"""One row of a data file, as the model will see it."""

import heapq
import json
import statistics
from collections.abc import Iterable, Iterator
from itertools import batched
from pathlib import Path

from jinja2 import TemplateError

from data_builders.errors import UserError
from data_builders.rows import Messages, Row, count_rows, create_row_error, iter_prompts, read_row
from data_builders.task import get_task
from verl_puzzles.core.console import escape_control_characters
from verl_puzzles.core.generation_config import GenerationConfig
from verl_puzzles.inference.prompting import PromptTokenizer

MEASURED_ROWS = 2000  # tokenizing 100,000 long prompts takes minutes
_BATCH_ROWS = 256


def format_row(
    path: Path, row_number: int, config: GenerationConfig | None = None, *, all_rows: bool = False
) -> Iterator[str]:
    """Yield the report sections for row `row_number` of `path`; with `config`, also its rendering and token counts."""
    row = read_row(path, row_number)
    answer = _get_answer(path, row_number, row)
    prompter = PromptTokenizer.load(config) if config else None
    yield _format_section(
        f"row {row_number:,} of {count_rows(path):,}", f"id: {row.id}\ndata_source: {row.data_source}"
    )
    yield _format_section("extra_info", json.dumps(row.extra_info, ensure_ascii=False, default=str))
    if prompter is None:
        yield from (_format_section(message["role"], message["content"]) for message in row.prompt)
        yield _format_section("answer", answer)
        return
    try:
        (rendered,) = prompter.generation.render(prompter.tokenizer, [row.prompt])
        yield _format_section(f"as {prompter.generation.model} sees it", rendered + "<the response starts here>")
        yield _format_section("answer", answer)
        yield _format_section("tokens", _format_token_counts(path, row, answer, prompter, all_rows))
    except TemplateError as error:
        raise UserError(f"The chat template refuses a prompt of {path}: {error}. Add --raw.") from error


def _format_section(title: str, body: str) -> str:
    return "\n".join(map(escape_control_characters, [f"--- {title} ---", *body.split("\n")]))


def _get_answer(path: Path, row_number: int, row: Row) -> str:
    task = get_task(row.data_source)
    try:
        if reference := task.get_reference_completion(row.truth):
            return reference
    except (ValueError, KeyError, TypeError) as error:
        raise create_row_error(path, row_number, f"not a puzzle that can be scored ({error!r})") from error
    if task.has_override("get_puzzle_key"):
        return "(none: the puzzle has no solution)"
    truth = row.ground_truth
    return truth if isinstance(truth, str) else json.dumps(truth, ensure_ascii=False, default=str)


def _format_token_counts(path: Path, row: Row, answer: str, prompter: PromptTokenizer, all_rows: bool) -> str:
    row_count = count_rows(path)
    (prompt_length,) = _count_tokens(prompter, [row.prompt])
    lines = [
        f"this prompt: {prompt_length}",
        f"this answer: {len(prompter.tokenizer.encode(answer, add_special_tokens=False))}",
    ]
    if all_rows or row_count <= MEASURED_ROWS:
        lengths = _count_tokens(prompter, iter_prompts(path))
        median = statistics.median_low(lengths)
        lines.append(f"all {row_count:,} prompts: shortest {min(lengths)}, median {median}, longest {max(lengths)}")
        lines.append(f"data.max_prompt_length must be at least {max(lengths)}")
    else:
        longest_prompts = heapq.nlargest(MEASURED_ROWS, iter_prompts(path), key=_count_characters)
        longest = max(_count_tokens(prompter, longest_prompts))
        lines.append(f"longest of the {MEASURED_ROWS:,} prompts with the most characters: {longest}")
        lines.append(f"--all-rows measures all {row_count:,}")
    return "\n".join(lines)


def _count_characters(prompt: Messages) -> int:
    return sum(len(message["content"]) for message in prompt)


def _count_tokens(prompter: PromptTokenizer, prompts: Iterable[Messages]) -> list[int]:
    batches = map(list, batched(prompts, _BATCH_ROWS))
    return [
        len(token_ids) for batch in batches for token_ids in prompter.generation.tokenize(prompter.tokenizer, batch)
    ]
