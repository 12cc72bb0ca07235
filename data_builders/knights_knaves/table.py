"""Writing records as verl rows, and reading the files back for the overlap checks of `stats.json`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from data_builders.knights_knaves.cells import Cell
from data_builders.knights_knaves.generator import Record
from data_builders.knights_knaves.isomorphism import IsomorphSet
from data_builders.knights_knaves.statements import get_statements_json, hash_text
from data_builders.knights_knaves.task import DATA_SOURCE
from data_builders.rows import BATCH_ROWS, make_table, open_parquet, open_table_writer


def _get_data_source(split: str, record: Record) -> str:
    """verl logs one validation curve for each `data_source`, so the evaluation split has one for each size."""
    if split == "eval":
        return f"{DATA_SOURCE}_eval_n{record.cell.n_people:02d}"
    return DATA_SOURCE if split == "train" else f"{DATA_SOURCE}_{split}"


def create_record_table(records: Sequence[Record], split: str, first_index: int = 0) -> pa.Table:
    """Return `records` as verl rows of `split`, indexed from `first_index`."""
    extra: dict[str, list[int | None]] = {
        **{name: [record.cell[index] for record in records] for index, name in enumerate(Cell._fields)},
        "cell_seed": [record.cell_seed for record in records],
        "source_index": [record.source_index for record in records],
    }
    return make_table(
        data_source=[_get_data_source(split, record) for record in records],
        prompts=[[{"role": "user", "content": record.prompt}] for record in records],
        ability="logic",
        ground_truths=[record.ground_truth for record in records],
        split=split,
        ids=[record.id for record in records],
        extra={name: pa.array(values, pa.int64()) for name, values in extra.items()},
        first_index=first_index,
    )


def write_split(path: Path, records: Iterable[Record], split: str) -> None:
    """Stream `records` to `path` as rows of `split`, in bounded memory."""
    with open_table_writer(path, create_record_table([], split).schema) as writer:
        for index, batch in enumerate(batched(records, BATCH_ROWS)):
            writer.write_table(create_record_table(batch, split, index * BATCH_ROWS))


def count_overlaps(train: Path, evaluation: Path, excluded: Mapping[str, Path]) -> dict[str, int]:
    """Return how many rows of `train` and `evaluation` fail each check. `excluded` maps split names to files."""
    held_out = {name: _read_held_out(path) for name, path in excluded.items()}
    return _count_split_overlaps("eval", evaluation, held_out) | _count_split_overlaps(
        "train", train, {"eval": _read_held_out(evaluation), **held_out}
    )


def _count_split_overlaps(
    split: str, path: Path, held_out: Mapping[str, tuple[IsomorphSet, set[str]]]
) -> dict[str, int]:
    isomorphs, prompts = dict.fromkeys(held_out, 0), dict.fromkeys(held_out, 0)
    row_count, digests = 0, set()
    for prompt, statements in _iter_rows(path):
        row_count += 1
        digests.add(hash_text(statements))
        for name, (held_out_puzzles, held_out_prompts) in held_out.items():
            isomorphs[name] += statements in held_out_puzzles
            prompts[name] += prompt in held_out_prompts
    return {
        f"{split}_duplicate_statements": row_count - len(digests),
        **{f"{split}_isomorphic_to_{name}": count for name, count in isomorphs.items()},
        **{f"{split}_prompts_in_{name}": count for name, count in prompts.items()},
    }


def _read_held_out(path: Path) -> tuple[IsomorphSet, set[str]]:
    puzzles, prompts = IsomorphSet(), set()
    for prompt, statements in _iter_rows(path):
        puzzles.add(statements)
        prompts.add(prompt)
    return puzzles, prompts


def _iter_rows(path: Path) -> Iterator[tuple[str, str]]:
    """Each row's prompt and the JSON of its statements."""
    with open_parquet(path) as file:
        for group in range(file.num_row_groups):  # `iter_batches` would keep all the bytes that it has read
            [batch] = file.read_row_group(group, ["prompt", "reward_model.ground_truth"]).combine_chunks().to_batches()
            prompts = pc.list_flatten(batch["prompt"]).field("content").to_pylist()
            ground_truths = batch["reward_model"].field("ground_truth").to_pylist()
            yield from zip(prompts, map(get_statements_json, ground_truths), strict=True)
