"""Read externally generated completions, and match each to a row by its id, puzzle or prompt."""

import json
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import msgspec

from data_builders.errors import UserError
from data_builders.rows import Row
from data_builders.task import Task
from verl_puzzles.evaluation.problems import INVALID_TRUTH_ERRORS, ProblemSet, has_puzzle_keys
from verl_puzzles.evaluation.records import MAX_LINE_BYTES, Answer, decode_lines

LINE_FORMAT = 'Each line must be UTF-8 JSON like {"id": "...", "completion": "..."}.'
MAX_COMPLETION_LINE_BYTES = MAX_LINE_BYTES // 2  # so that the longer line of its record can be read back
MAX_TOKENS = 10**9
MAX_SHOWN_IDS = 5
PROMPT_SUFFIX_LENGTH = 32
PROMPT_FIELDS = ("prompt", "input", "question", "quiz", "messages")
TRUTH_FIELDS = ("gts", "ground_truth")

Location = tuple[str, int]  # a problem's id and the index of one of its variants

# The spellings of the common inference APIs, in lower case.
FINISH_REASONS = {
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "max_new_tokens", "limit"), "length"),
    **dict.fromkeys(("model_length", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("stop", "end_turn", "stop_sequence", "eos", "eos_token", "complete", "completed", "word"), "stop"),
    **{name: name for name in ("tool_calls", "tool_call", "tool_use", "function_call", "pause_turn", "abort", "error")},
    **{name: name for name in ("content_filter", "content_filtered", "safety", "recitation", "refusal", "other")},
}


class _Fields(msgspec.Struct, gc=False):
    """The fields of a line that have a fixed type."""

    id: str | int | None = None
    completion: str | msgspec.UnsetType = msgspec.UNSET
    tokens: float | None = None
    finish_reason: str | dict[str, Any] | None = None
    row_variant: int | None = None


_FIELD_NAMES = frozenset(_Fields.__struct_fields__)
# Python and pandas write NaN for a missing value, and -Infinity among log-probabilities. msgspec refuses both.
_decode_json = json.JSONDecoder(parse_constant=lambda _: None).decode


@dataclass(frozen=True)
class Completions:
    problems: ProblemSet  # those that are answered
    answers: list[Answer]
    notes: list[str]
    prompt_suffix: str  # the end of a verl dump's rendered prompts; empty for any other file


class RowIndex:
    """An index of the rows of `problems` by ground truth, puzzle key and prompt."""

    def __init__(self, problems: ProblemSet) -> None:
        self.problems = problems
        self._tasks = {problem.task for problem in problems.by_id.values() if has_puzzle_keys(problem.task)}
        self._margins = (0, 0)  # the lengths of the chat markup around the last matched prompt
        self._match_counts: Counter[tuple[str, ...]] = Counter()
        self._match_truth = lru_cache(maxsize=1 << 12)(self._match_encoded_truth)

    def find_row(self, line: dict[str, Any], id: str | None = None) -> tuple[str, int | None] | None:
        """Return the id and variant (or None) that `line` answers. Raises ValueError if `id` contradicts its puzzle."""
        nested_id = _get_nested(line, "extra_info", "id")
        if id is None and nested_id is not None:
            id = str(nested_id)
        by_puzzle = self._match_answer(line) or self._match_puzzle(line)
        by_prompt = [match for name in PROMPT_FIELDS for match in self._by_prompt.get(_get_text(line.get(name)), ())]
        matches = [match for match in by_puzzle or () if match in by_prompt] or by_puzzle or by_prompt
        if id in self.problems.by_id:
            matches = [match for match in matches if match[0] == id]
            if by_puzzle is not None and not matches:
                raise ValueError(f"its puzzle is not that of the id {id!r} in {self.problems.path}. Check --data")
        elif not matches or by_puzzle == []:
            return None if id is None else (id, None)
        else:
            # A file without ids gives each copy of a puzzle its own id. Completions are assigned round-robin.
            ids = tuple(dict.fromkeys(match[0] for match in matches))
            id = ids[self._match_counts[ids] % len(ids)]
            self._match_counts[ids] += 1
        assert id is not None
        variants = {variant for match_id, variant in matches if match_id == id}
        return id, variants.pop() if len(variants) == 1 else line.get("row_variant")

    def _match_answer(self, line: dict[str, Any]) -> list[Location] | None:
        """Many rows can have the ground truth of `line`, so its prompt, which may be rendered, selects among them."""
        if not self._by_answer:
            return None
        by_prompt = self._by_answer.get(encode_ground_truth(next(_iterate_truths(line), None)), {})
        text = _normalize_text(next(filter(None, (_get_text(line.get(name)) for name in PROMPT_FIELDS)), ""))
        if not text:
            return next(iter(by_prompt.values())) if len(by_prompt) == 1 else None
        prompt = text[self._margins[0] : len(text) - self._margins[1]]  # avoids a search for each line
        if prompt not in by_prompt:
            if not (prompt := max(filter(text.__contains__, by_prompt), key=len, default="")):
                return None
            self._margins = text.rindex(prompt), len(text) - text.rindex(prompt) - len(prompt)
        return by_prompt[prompt]

    def _match_puzzle(self, line: dict[str, Any]) -> list[Location] | None:
        """None if `line` states no puzzle."""
        for truth in _iterate_truths(line):
            if (matches := self._match_truth(msgspec.json.encode(truth))) is not None:
                return matches
        for fields in (line, line.get("extra_info"), line.get("metadata")):
            if isinstance(fields, dict) and (matches := self._match_fields(fields)) is not None:
                return matches
        return None

    def _match_encoded_truth(self, encoded: bytes) -> list[Location] | None:
        truth = json.loads(encoded)
        with suppress(ValueError, RecursionError):
            truth = json.loads(truth) if isinstance(truth, str) else truth
        if not isinstance(truth, dict):
            return None
        return self._by_truth.get(msgspec.json.encode(truth, order="sorted")) or self._match_fields(truth)

    def _match_fields(self, fields: dict[str, Any]) -> list[Location] | None:
        for task in self._tasks:
            with suppress(*INVALID_TRUTH_ERRORS):
                key = task.get_puzzle_key(fields)
                return self._by_puzzle.get((task, key), [])
        return None

    @cached_property
    def _by_truth(self) -> dict[bytes, list[Location]]:
        index = defaultdict(list)
        for location, task, row in self._iterate_rows():
            if task in self._tasks:
                index[msgspec.json.encode(row.truth, order="sorted")].append(location)
        return index

    @cached_property
    def _by_answer(self) -> dict[bytes, dict[str, list[Location]]]:
        """The rows whose ground truth does not identify them, by ground truth and then by prompt."""
        index: dict[bytes, dict[str, list[Location]]] = defaultdict(dict)
        for location, task, row in self._iterate_rows():
            if task not in self._tasks:
                prompt = _normalize_text(_get_text(row.prompt) or row.prompt[-1]["content"])
                index[encode_ground_truth(row.ground_truth)].setdefault(prompt, []).append(location)
        return index

    @cached_property
    def _by_puzzle(self) -> dict[tuple[Task, str], list[Location]]:
        index = defaultdict(list)
        for location, task, row in self._iterate_rows():
            with suppress(*INVALID_TRUTH_ERRORS):
                key = task, task.get_puzzle_key(row.truth)
                index[key].append(location)
        return index

    @cached_property
    def _by_prompt(self) -> dict[str | None, list[Location]]:
        index = defaultdict(list)
        for location, _, row in self._iterate_rows():
            for text in {_get_text(row.prompt), _get_text(row.truth.get("question"))} - {None}:
                index[text].append(location)
        return index

    def _iterate_rows(self) -> Iterator[tuple[Location, Task, Row]]:
        for id, problem in self.problems.by_id.items():
            for variant, row in enumerate(problem.variants):
                yield (id, variant), problem.task, row


def read_completions(path: Path, problems: ProblemSet) -> Completions:
    """Return the completions in the JSON Lines file `path`, matched to `problems`.

    Every problem must be answered, except in a verl dump, which can cover several files or a random subset.
    """
    if not path.is_file():
        raise UserError(f"{path} is not a file. Give a JSON Lines file of completions.")
    index = RowIndex(problems)
    answers: dict[str, list[Answer]] = {id: [] for id in problems.by_id}
    unknown_ids, skipped_count, is_verl_dump, prompt_suffix = {}, 0, True, ""

    def parse_line(text: str) -> Answer | None:
        nonlocal is_verl_dump, prompt_suffix
        if not isinstance(line := _decode_json(text), dict):
            raise ValueError("not a JSON object")
        is_verl_dump = is_verl_dump and line.keys() >= {"output", "gts", "step"}
        prompt_suffix = (_get_text(line.get("input")) or "")[-PROMPT_SUFFIX_LENGTH:] if is_verl_dump else ""
        if (answer := _parse_answer(line, index)) is None and not is_verl_dump:
            raise ValueError(
                f"it has no `id`, and no puzzle or prompt that is in {problems.path}. "
                f"Give the file that the prompts came from, or add each row's id, such as {next(iter(answers))!r}"
            )
        return answer

    for answer in decode_lines(path, parse_line, LINE_FORMAT, max_bytes=MAX_COMPLETION_LINE_BYTES):
        if answer is None:
            skipped_count += 1
        elif (samples := answers.get(answer.id)) is None:
            unknown_ids[answer.id] = True
        else:
            answer.sample = len(samples)
            samples.append(answer)
    if unknown_ids:
        raise UserError(
            f"{path} has ids that are not in {problems.path}: {_format_ids(unknown_ids)}. "
            f"Give the file that the prompts came from; the ids in this one look like {next(iter(answers))!r}."
        )
    notes = []
    if skipped_count:
        notes.append(f"{skipped_count:,} completions answer no puzzle of {problems.path} and are left out.")
    if missing := [id for id, samples in answers.items() if not samples]:
        if not is_verl_dump or len(missing) == len(answers):
            raise UserError(
                f"{path} has no completion for some problems of {problems.path}: {_format_ids(missing)}. "
                "Leaving them out would bias the result. Give a failed request an empty completion."
            )
        notes.append(
            f"verl sampled {len(answers) - len(missing):,} of the {len(answers):,} problems; those are scored."
        )
        problems = problems.select(answers.keys() - missing)
    return Completions(problems, [answer for samples in answers.values() for answer in samples], notes, prompt_suffix)


def normalize_finish_reason(reason: str | None) -> str | None:
    """Return an API's finish `reason` in standard form, such as "length" or "stop". Raises ValueError if unknown."""
    if not reason:
        return None
    if (normalized := FINISH_REASONS.get(reason.strip().lower().rpartition(".")[2])) is None:  # FinishReason.STOP
        raise ValueError(
            f'unknown finish_reason {reason[:100]!r}: write "length" for a truncated response, and otherwise "stop"'
        )
    return normalized


def _parse_answer(line: dict[str, Any], index: RowIndex) -> Answer | None:
    """None if the line has no id and matches no row."""
    if "completion" not in line and "output" in line:
        line["completion"] = line.pop("output")
    if type(line.get("tokens")) is int and abs(line["tokens"]) > MAX_TOKENS:
        line["tokens"] = float("inf")  # it may be too large for a float
    fields = msgspec.convert(line, _Fields, strict=False)  # "12" is 12
    if fields.completion is msgspec.UNSET:
        raise ValueError("Object missing required field `completion`")
    fields.completion.encode()  # raises for a lone surrogate, which no record could store
    if fields.tokens is not None and not (0 <= fields.tokens <= MAX_TOKENS and fields.tokens.is_integer()):
        raise ValueError(f"`tokens` must be an integer from 0 to {MAX_TOKENS:,}")
    reason = fields.finish_reason
    reason = normalize_finish_reason(str(reason.get("type")) if isinstance(reason, dict) else reason)

    id, variant = None if fields.id is None else str(fields.id), fields.row_variant
    if not line.keys() <= _FIELD_NAMES:
        id, variant = index.find_row(line, id) or (id, variant)
    if id is None:
        return None
    if variant and (problem := index.problems.by_id.get(id)) and variant not in range(len(problem.variants)):
        variant = None  # the record was scored against another file
    return Answer(id, fields.completion, 0, None if fields.tokens is None else int(fields.tokens), reason, variant)


def _format_ids(ids: Collection[str]) -> str:
    shown = ", ".join(repr(id[:100]) for id in list(ids)[:MAX_SHOWN_IDS])
    return shown if len(ids) <= MAX_SHOWN_IDS else f"{shown} and {len(ids) - MAX_SHOWN_IDS:,} more"


def encode_ground_truth(stored: Any) -> bytes:
    """Return a key for the ground truth `stored`, without the null fields that concatenating files adds to a struct."""
    if isinstance(stored, dict):
        stored = {name: value for name, value in stored.items() if value is not None}
    return msgspec.json.encode(stored, order="sorted")


def _iterate_truths(line: dict[str, Any]) -> Iterator[Any]:
    truths = (*map(line.get, TRUTH_FIELDS), _get_nested(line, "reward_model", "ground_truth"))
    return (truth for truth in truths if truth is not None)


def _normalize_text(text: str) -> str:
    """Tokenizers and chat templates change the spacing and the Unicode form."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _get_nested(line: dict[str, Any], outer_key: str, inner_key: str) -> Any:
    return line[outer_key].get(inner_key) if isinstance(line.get(outer_key), dict) else None


def _get_text(prompt: Any) -> str | None:
    """A prompt's text, or the content of the last user message in a list of messages."""
    if isinstance(prompt, list):
        contents = [each.get("content") for each in prompt if isinstance(each, dict) and each.get("role") == "user"]
        prompt = contents[-1] if contents else None
    return prompt.strip() if isinstance(prompt, str) else None
