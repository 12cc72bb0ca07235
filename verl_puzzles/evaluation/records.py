"""A completion before and after scoring, and the JSON Lines reader."""

from collections.abc import Callable, Iterator
from functools import partial
from json import JSONDecodeError
from pathlib import Path

import msgspec

from data_builders.errors import UserError

MAX_LINE_BYTES = 32 << 20


class Answer(msgspec.Struct, gc=False):
    id: str
    completion: str
    sample: int = 0
    tokens: int | None = None
    finish_reason: str | None = None
    row_variant: int | None = 0  # an index into `Problem.variants`; None: infer it from the completion


class Record(msgspec.Struct, gc=False):
    id: str
    sample: int
    completion: str
    tokens: int | None
    finish_reason: str | None
    score: float
    acc: float | None  # None: the reward is shaped, and no verifier reads the row
    acc_reference: float | None  # this flag and the next three are None if the reward does not report them
    format_ok: float | None
    parsed: float | None
    right_inputs: float | None
    reason: str
    pred: str
    value: str
    template: str | None  # the answer pattern
    acc_lenient: float | None = None  # None in a stored evaluation that has no such field
    row_variant: int = 0


def read_lines[Line](
    path: Path, line_type: type[Line], fix: str, *, allow_partial_line: bool = False
) -> Iterator[Line]:
    """Yield each line of `path` as a `line_type`. The other arguments are those of `decode_lines`."""
    return decode_lines(path, msgspec.json.Decoder(line_type).decode, fix, allow_partial_line=allow_partial_line)


def decode_lines[Line](
    path: Path,
    decode: Callable[[str], Line],
    fix: str,
    *,
    allow_partial_line: bool = False,
    max_bytes: int = MAX_LINE_BYTES,
) -> Iterator[Line]:
    """Yield `decode` of each line of `path`. An invalid line raises UserError with its number and the text `fix`.

    `allow_partial_line` skips a last line that has no newline. A line longer than `max_bytes` is invalid.
    """
    with path.open("rb") as file:
        for line_number, line in enumerate(iter(partial(file.readline, max_bytes + 1), b""), start=1):
            if len(line) > max_bytes:
                raise UserError(f"{path}, line {line_number}: longer than the limit of {max_bytes >> 20} MiB. {fix}")
            if line.isspace() or (allow_partial_line and not line.endswith(b"\n")):
                continue
            try:
                yield decode(line.decode("utf-8-sig" if line_number == 1 else "utf-8"))
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                cause = str(error)
                if isinstance(error, JSONDecodeError):
                    cause = f"invalid JSON: {error.msg}, column {error.pos + 1}"
                raise UserError(f"{path}, line {line_number}: {cause}. {fix}") from error
