"""The problems to roll out: puzzles or math, from a verl parquet or a table of problems and answers."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from data_builders import rows
from data_builders.errors import UserError
from data_builders.files import hash_file
from data_builders.maths import MATH_INSTRUCTION, SPREADSHEET_NUMBER, read_references
from data_builders.sources import Source
from data_builders.task import get_task
from reward_fns import get_task_name
from reward_fns.maths.references import MAX_TEXT_CHARACTERS, AmbiguousListError
from verl_puzzles.prm.options import AnswerList

PROBLEM_COLUMNS = ("problem", "question")


@dataclass(frozen=True)
class Problem:
    id: str
    source: str
    prompt: rows.Messages
    ground_truth: Any  # for math, the reference answer as text, or a list of alternatives
    extra_info: dict[str, Any] = field(default_factory=dict)  # for a custom reward

    @property
    def is_math(self) -> bool:
        return not is_puzzle(self.source)


def is_puzzle(source: str) -> bool:
    """Whether the data source `source` belongs to a task but `math`. Any other source is graded as math."""
    try:
        return get_task_name(source) != "math"
    except ValueError:
        return False


def get_statement(prompt: rows.Messages) -> str:
    """The last user message of `prompt`, which excludes system text and few-shot examples."""
    return next((turn for turn in reversed(prompt) if turn["role"] == "user"), prompt[-1])["content"].strip()


def compute_shuffle_key(seed: int, id: str) -> bytes:
    """A sort key for `id` that gives a random order for `seed`, independent of the input order."""
    return hashlib.sha256(f"{seed} {id}".encode()).digest()


def read_problems(path: Path, answer_list: AnswerList | None = None) -> list[Problem]:
    """The distinct problems in `path`, a verl parquet or a table. See `parse_reference` for `answer_list`."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Give a verl parquet, or a table with `problem` and `answer` columns.")
    is_verl, is_float32 = _inspect_parquet(path) if path.suffix.lower() in (".parquet", ".pq", "") else (False, False)
    records = _iter_verl_records(path) if is_verl else _iter_table_records(path)
    by_id: dict[str, Problem] = {}
    for row_number, (source, prompt, truth, extra_info) in enumerate(records, start=1):
        location = f"{path}, row {row_number}"
        if not isinstance(source, str):
            raise rows.create_row_error(path, row_number, "`data_source` is not text")
        if sum(len(turn["content"]) for turn in prompt) > MAX_TEXT_CHARACTERS:
            raise UserError(
                f"{location}: the problem has more than {MAX_TEXT_CHARACTERS:,} characters. Remove the row."
            )
        id = hashlib.sha256(msgspec.json.encode(prompt, order="sorted")).hexdigest()[:16]
        if is_puzzle(source):
            id = str(rows.decode_truth(path, row_number, truth).get("id") or id)
        else:
            if is_float32 and isinstance(truth, float):
                truth = float(str(np.float32(truth)))  # 0.1, not 0.10000000149
            try:
                truth = parse_reference(truth, answer_list)
            except ValueError as error:
                raise UserError(f"{location}: {error}.") from error
        earlier = by_id.setdefault(id, Problem(id, source, prompt, truth, extra_info or {}))
        if earlier.ground_truth != truth and not (is_puzzle(source) and _is_same_puzzle(source, earlier, truth)):
            raise UserError(f"{location}: an earlier row gives this problem another answer. Remove one.")
    if not by_id:
        raise UserError(f"{path} has no rows. Give a file with at least one problem.")
    return list(by_id.values())


def _is_same_puzzle(source: str, earlier: Problem, ground_truth: Any) -> bool:
    """One puzzle may occur with its numbers reordered or its people renamed."""
    with suppress(ValueError, KeyError, TypeError):
        truths = (
            json.loads(truth) if isinstance(truth, str) else truth for truth in (earlier.ground_truth, ground_truth)
        )
        first, second = map(get_task(source).get_puzzle_key, truths)
        return first == second
    return False


def _inspect_parquet(path: Path) -> tuple[bool, bool]:
    """Whether the file is read as a verl parquet, and whether its answers are float32."""
    with rows.open_parquet(path) as file:
        names = {name.lower(): name for name in file.schema_arrow.names}
        types = {column.path.lower(): column.physical_type for column in file.schema}
    is_verl = "reward_model" in names or not _has_problem_columns(names)
    return is_verl, types.get("reward_model.ground_truth" if is_verl else "answer") == "FLOAT"


def _has_problem_columns(record: Mapping[str, Any]) -> bool:
    return "answer" in record and any(name in record for name in PROBLEM_COLUMNS)


def _iter_verl_records(path: Path) -> Iterator[tuple[Any, rows.Messages, Any, Any]]:
    with rows.open_parquet(path) as file:
        has_extra_info = "extra_info" in file.schema_arrow.names
        extra_infos = file.read(["extra_info"])["extra_info"].to_pylist() if has_extra_info else repeat(None)
    columns = zip(rows.iter_prompts(path), rows.iter_ground_truths(path), extra_infos, strict=False)
    return ((source, prompt, truth, extra_info) for prompt, (source, truth), extra_info in columns)


def _iter_table_records(path: Path) -> Iterator[tuple[Any, rows.Messages, Any, Any]]:
    table = Source(str(path))
    source = f"maths_{path.stem}" if is_puzzle(path.stem) else path.stem
    for row_number, (line_number, record) in enumerate(table.iter_records(_has_problem_columns), start=1):
        text = next((record[name] for name in PROBLEM_COLUMNS if name in record), None)
        if not (isinstance(text, str) and text.strip()) or record.get("answer") in (None, ""):
            cause = f"every row needs a `problem` and an `answer`, and this one has {record!r:.120}"
            raise table.create_error(cause, row=row_number, line=line_number)
        if path.suffix.lower() in (".csv", ".tsv", ".txt") and SPREADSHEET_NUMBER.fullmatch(record["answer"]):
            cause = f"the answer {record['answer']!r:.40} is ambiguous. Write a number as -2.5, and a list as `2, 5`"
            raise table.create_error(cause, row=row_number, line=line_number)
        yield source, [{"role": "user", "content": text + MATH_INSTRUCTION}], record["answer"], None


def read_source_problems(
    settings: Mapping[str, Any], recorded_path: str | None = None, data: Path | None = None
) -> dict[str, Problem]:
    """The problems that rollouts with `settings` were made from, by id. Empty if their file is not found.

    The file is identified by its SHA-256. It is `data`, or at `recorded_path`, or under the recipes' `DATA_ROOT`.
    """
    if data and hash_file(data) != settings.get("data"):
        raise UserError(f"{data} differs from the file that `prm rollouts` read. Give that file as --data.")
    data_root = Path(os.environ.get("DATA_ROOT", "data"))
    candidates = [data] if data else [Path(recorded_path or ""), *sorted(data_root.rglob("*.parquet"))]
    for path in candidates if "data" in settings else []:
        if path.is_file() and hash_file(path) == settings["data"]:
            return {problem.id: problem for problem in read_problems(path, settings.get("answer_list"))}
    return {}


def parse_reference(ground_truth: Any, answer_list: AnswerList | None) -> str | list[str]:
    """The reference answer in `ground_truth`, or its alternatives if `answer_list` is ANY. Raises ValueError."""
    try:
        references = read_references(ground_truth, answer_list)
    except AmbiguousListError as error:
        raise ValueError(
            f"the ground truth lists several answers, {ground_truth!r:.80}. Add `--answer-list any` if each alone is "
            "correct, or `--answer-list all` if a response must give all of them"
        ) from error
    return references[0] if len(references) == 1 else references
