"""Puzzles as verl rows, with their difficulty and a reference expression."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from data_builders import rows
from data_builders.countdown.prompts import SYSTEM, render_prompt
from data_builders.countdown.puzzle import Puzzle, rate_difficulty
from data_builders.countdown.solver import solve_all
from data_builders.task import PromptStyle

TRAINING_SPLITS = ("pool", "train")
_BATCH_ROWS = 4000  # few Python objects alive at once, which also halves the garbage collector's work


def _get_data_source(split: str) -> str:
    """Every other split gets its own name, so that verl draws one validation curve for each."""
    return "countdown" if split in TRAINING_SPLITS else f"countdown_{split}"


def create_table(puzzles: Sequence[Puzzle], *, split: str, prompt_style: str = PromptStyle.CHAT) -> pa.Table:
    """Return `puzzles` as verl rows of `split`, with prompts in `prompt_style`."""
    style = PromptStyle(prompt_style)
    starts = range(0, max(len(puzzles), 1), _BATCH_ROWS)
    return pa.concat_tables(
        _create_batch(puzzles[start : start + _BATCH_ROWS], split, style, start) for start in starts
    )


def _create_batch(puzzles: Sequence[Puzzle], split: str, style: PromptStyle, first_index: int) -> pa.Table:
    ids = [puzzle.id for puzzle in puzzles]
    sizes = [len(puzzle.numbers) for puzzle in puzzles]
    solutions = solve_all(puzzles)
    ratings = list(map(rate_difficulty, sizes, solutions))
    return rows.make_table(
        data_source=_get_data_source(split),
        prompts=_create_prompts(puzzles, style),
        ability="math",
        ground_truths=[
            f'{{"id": "{name}", "numbers": {list(puzzle.numbers)}, "target": {puzzle.target}}}'
            for name, puzzle in zip(ids, puzzles, strict=True)
        ],
        split=split,
        ids=ids,
        first_index=first_index,
        extra={
            "numbers": pa.array([puzzle.numbers for puzzle in puzzles], pa.list_(pa.int64())),
            "target": pa.array([puzzle.target for puzzle in puzzles], pa.int64()),
            "n_numbers": pa.array(sizes, pa.int64()),
            "difficulty": pa.array([rating.difficulty for rating in ratings], pa.string()),
            "difficulty_score": pa.array([rating.difficulty_score for rating in ratings], pa.float64()),
            "derivations": pa.array([rating.derivations for rating in ratings], pa.int64()),
            "needs_fractions": pa.array([rating.needs_fractions for rating in ratings], pa.bool_()),
            "operator_variety": pa.array([rating.operator_variety for rating in ratings], pa.int64()),
            "reference_expression": pa.array([found.expression if found else None for found in solutions], pa.string()),
        },
    )


def _create_prompts(puzzles: Sequence[Puzzle], style: PromptStyle) -> pa.Array:
    """Assembled from flat columns, which takes a third of the time of converting a dict for each message."""
    roles = ["user"] if style.raw_text else ["system", "user"]
    contents = [SYSTEM] * (len(roles) * len(puzzles))
    contents[len(roles) - 1 :: len(roles)] = [render_prompt(puzzle, style) for puzzle in puzzles]
    columns = [pa.array(column, pa.string()) for column in (roles * len(puzzles), contents)]
    messages = pa.StructArray.from_arrays(columns, fields=list(rows.PROMPT_TYPE.value_type))
    return pa.ListArray.from_arrays(np.arange(0, len(contents) + 1, len(roles), dtype=np.int32), messages)
