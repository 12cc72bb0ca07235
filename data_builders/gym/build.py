"""Generating a weighted mix of reasoning-gym tasks, with disjoint splits and verified rows."""

import hashlib
import io
import json
import math
import os
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout, suppress
from difflib import get_close_matches
from itertools import accumulate, count, pairwise
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import msgspec

from data_builders import dataset_directory, rows
from data_builders.errors import UserError
from data_builders.leaks import hash_prompt
from data_builders.literals import parse_literal
from data_builders.questions import ANSWER_TAG_INSTRUCTION
from reward_fns.gym import DATA_SOURCE_PREFIX, EXTRA, compute_score

MAX_REJECTED_SAMPLES = 1000  # consecutive
REFUSED_TASKS = {"composite": "it only combines other tasks. Give their names, as in `gcd:2 lcm:1`"}
_FILES = {"train": "train.parquet", "eval": "eval.parquet"}
_CHUNK_SIZE = 1000  # entries of one library dataset; some generate all of theirs on construction
# These generators iterate over sets of strings, so their output depends on the interpreter's hash seed.
_HASH_ORDERED_TASKS = {"isomorphic_strings", "knight_swap", "polynomial_multiplication", "ransom_note", "word_ladder"}
_WRONG_ANSWER = "no idea"
# Tasks that accept many answers leave `answer` empty. These have an example in their metadata.
_EXAMPLE_KEYS = ("example_answer", "example_correct_answer", "possible_answer")


class Component(NamedTuple):
    """One task of a mix."""

    name: str
    weight: float
    options: dict[str, Any]


class _Sample(NamedTuple):
    id: str
    prompt_key: str
    data_source: str
    prompt: rows.Messages
    ground_truth: str


def parse_mix(task_arguments: Sequence[str], option_arguments: Sequence[str]) -> list[Component]:
    """Return the mix of the `NAME[:WEIGHT]` and `[NAME.]KEY=VALUE` arguments, or raise UserError."""
    try:
        from reasoning_gym.factory import DATASETS
    except ImportError as error:
        raise UserError(f"This command needs reasoning-gym. Run `pip install 'verl-puzzles[{EXTRA}]'`.") from error
    mix: dict[str, Component] = {}
    for argument in task_arguments:
        name, separator, weight_text = argument.partition(":")
        if name in REFUSED_TASKS:
            raise UserError(f"The task {name} is not supported: {REFUSED_TASKS[name]}.")
        if name not in DATASETS:
            names = get_close_matches(name, DATASETS) or sorted(DATASETS.keys() - REFUSED_TASKS)
            raise UserError(f"reasoning-gym has no task {name!r}. Choose one of {', '.join(names)}.")
        weight = math.nan
        with suppress(ValueError):
            weight = float(weight_text) if separator else 1.0
        if not 0 < weight < 1e100 or name in mix:
            raise UserError(f"Invalid task {argument!r}. Give each task once, as NAME or NAME:WEIGHT above 0.")
        mix[name] = Component(name, weight, {})
    defaults = {
        name: {key: value for key, value in vars(DATASETS[name][1]()).items() if key not in ("seed", "size")}
        for name in mix
    }
    for argument in sorted(option_arguments, key=lambda text: "." in text.partition("=")[0]):  # one task's own last
        path, separator, text = argument.partition("=")
        owner, _, key = path.rpartition(".")
        names = [name for name in mix if owner in ("", name) and key in defaults[name]]
        if not (names and separator):
            known = "; ".join(f"{name} has {', '.join(keys) or 'none'}" for name, keys in defaults.items())
            raise UserError(f"--option takes [NAME.]KEY=VALUE, not {argument!r}. Of the keys, {known}.")
        for name in names:
            mix[name].options[key] = _parse_option(argument, text, defaults[name][key])
    return list(mix.values())


def _parse_option(argument: str, text: str, default: Any) -> Any:
    """The library does not check types: it would read the text "no" as true."""
    value: Any = text
    with suppress(ValueError):
        value = text if isinstance(default, str) else parse_literal("option", text)
    expected_type = list if isinstance(default, list | tuple) else type(default)
    try:
        return msgspec.json.decode(msgspec.json.encode(value), type=Any if default is None else expected_type)
    except (msgspec.ValidationError, TypeError) as error:
        raise UserError(f"Invalid --option {argument!r}: {error}. Its default is {default!r:.80}.") from error


def build_mix(
    out: Path,
    mix: Sequence[Component],
    train_size: int,
    eval_size: int,
    seed: int,
    *,
    overwrite: bool = False,
    allow_overlap: bool = False,
) -> list[str]:
    """Write `train_size` and `eval_size` rows of `mix` to `out`. Returns notes on repeated and rejected problems."""
    train_counts = _divide_rows("--train-size", train_size, [component.weight for component in mix])
    eval_counts = _divide_rows("--eval-size", eval_size, [1] * len(mix))
    tasks = [component._asdict() for component in mix]
    options = {"task": "reasoning_gym", "mix": tasks, "train_size": train_size, "eval_size": eval_size, "seed": seed}
    notes: list[str] = []
    with dataset_directory.open_build(out, overwrite=overwrite, allow_overlap=allow_overlap) as staging:
        if overwrite or not dataset_directory.stage_earlier_build(out, staging, list(_FILES.values()), options):
            needs_hash_seed = any(component.name in _HASH_ORDERED_TASKS for component in mix)
            sample_splits = _sample_splits_in_subprocess if needs_hash_seed else _sample_splits
            splits, notes = sample_splits(mix, {"eval": eval_counts, "train": train_counts}, seed)
            for split, samples in splits.items():
                random.Random(seed).shuffle(samples)  # so that the first rows represent the mix
                ids, _, data_sources, prompts, ground_truths = zip(*samples, strict=True)
                table = rows.make_table(
                    data_source=data_sources,
                    prompts=prompts,
                    ability="reasoning",
                    ground_truths=ground_truths,
                    split=split,
                    ids=ids,
                    extra={},
                )
                rows.write_table(staging / _FILES[split], table)
        dataset_directory.write_manifest(
            staging,
            title="reasoning-gym tasks",
            description="Generated with reasoning-gym (Apache-2.0). No prompt of `eval` is in `train`.",
            splits=_FILES,
            options=options,
            train_split="train",
            validation_split="eval",
            libraries=["reasoning-gym"],
        )
    return notes


def _divide_rows(option: str, row_count: int, weights: Sequence[float]) -> list[int]:
    boundaries = [round(row_count * total / sum(weights)) for total in accumulate(weights, initial=0)]
    counts = [end - start for start, end in pairwise(boundaries)]
    if min(counts) < 1:
        minimum = math.ceil(sum(weights) / min(weights))
        raise UserError(f"{option} {row_count} leaves a task without rows. Give {minimum:,} or more.")
    return counts


def _sample_splits_in_subprocess(*arguments: Any) -> tuple[dict[str, list[_Sample]], list[str]]:
    """`_sample_splits` with a fixed hash seed, which only a new interpreter can have."""
    with patch.dict(os.environ, PYTHONHASHSEED="0"), ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_sample_splits, *arguments).result()


def _sample_splits(
    mix: Sequence[Component], counts: dict[str, list[int]], seed: int
) -> tuple[dict[str, list[_Sample]], list[str]]:
    """`eval` is sampled first, so it does not depend on the training size. Only `train` may repeat a prompt."""
    splits: dict[str, list[_Sample]] = {"eval": [], "train": []}
    eval_keys: set[str] = set()
    invalid_counts: Counter[str] = Counter()
    streams = [_generate_samples(component, seed) for component in mix]
    for split, samples in splits.items():
        for (name, _, _), stream, row_count in zip(mix, streams, counts[split], strict=True):
            for _ in range(row_count):
                for _ in range(MAX_REJECTED_SAMPLES):
                    sample = next(stream)
                    invalid_counts[name] += isinstance(sample, str)
                    if not isinstance(sample, str) and sample.prompt_key not in eval_keys:
                        break
                else:
                    cause = sample if isinstance(sample, str) else "they are all in `eval`. Lower --eval-size"
                    raise UserError(f"{name} gives no further problems: {cause}. Or change its --option values.")
                samples.append(sample)
                if split == "eval":
                    eval_keys.add(sample.prompt_key)
    notes = [f"{name}: {total:,} unverifiable problems were replaced." for name, total in (+invalid_counts).items()]
    if repeat_count := len(splits["train"]) - len({sample.prompt_key for sample in splits["train"]}):
        notes.append(f"Training rows that repeat a prompt: {repeat_count:,} (kept)")
    return splits, notes


def _generate_samples(component: Component, seed: int) -> Iterator[_Sample | str]:
    """Yield each entry as a sample, or the reason why it is invalid."""
    import reasoning_gym

    name, _, options = component
    for chunk_index in count():
        # The library seeds entry i with seed + i, so datasets with adjacent seeds share almost all entries.
        chunk_seed = int.from_bytes(hashlib.sha256(f"{seed} {name} {chunk_index}".encode()).digest()[:4]) // 2
        try:
            dataset = reasoning_gym.create_dataset(name, **options, seed=chunk_seed, size=_CHUNK_SIZE)
        except Exception as error:  # the library validates with assertions
            raise UserError(f"{name} rejects the options {options}: {error}. Change its --option values.") from error
        reads_metadata = type(dataset).score_answer is not reasoning_gym.dataset.ProceduralDataset.score_answer
        for index in range(_CHUNK_SIZE):
            try:
                with redirect_stdout(io.StringIO()):  # some generators print
                    entry = dataset[index]
            except Exception as error:  # some generators fail on some seeds
                yield f"its generator raises {error!r:.200}"
            else:
                yield _create_sample(component, entry, entry["metadata"] if reads_metadata else {})


def _create_sample(component: Component, entry: dict[str, Any], metadata: dict[str, Any]) -> _Sample | str:
    """The row is verified as stored, because JSON changes tuples, integer keys and dates."""
    prompt = [{"role": "user", "content": entry["question"].strip() + ANSWER_TAG_INSTRUCTION}]
    answer = entry["answer"]
    if answer is None and (example := next((metadata[key] for key in _EXAMPLE_KEYS if key in metadata), None)):
        answer = example if isinstance(example, str) else json.dumps(example)
    # No verifier reads these keys, and `source_index` would give two copies of one problem different ids.
    metadata = {key: value for key, value in metadata.items() if key not in ("source_index", "difficulty")}
    fields = {"task": component.name, "options": component.options, "answer": answer, "metadata": metadata}
    id = hashlib.sha256(json.dumps([prompt, fields], default=str).encode()).hexdigest()[:16]
    ground_truth = json.dumps({"id": id, **fields}, default=str)
    for text, expected in ((answer, 1), (_WRONG_ANSWER, 0)):
        if text is not None and compute_score("", f"<answer>{text}</answer>", ground_truth)["acc"] != expected:
            return f"its verifier {'rejects' if expected else 'accepts'} the answer {text!r:.60}"
    return _Sample(id, hash_prompt(prompt), DATA_SOURCE_PREFIX + component.name, prompt, ground_truth)
