"""A curriculum is the run's rows, written to a file in training order.

verl then reads that file without shuffling. The optimizer and the learning rate are unaffected by a stage boundary,
and the loader position in a checkpoint puts a resumed run in the right stage.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from data_builders import rows
from data_builders.errors import UserError
from data_builders.task import get_task


@dataclass(frozen=True)
class Stage:
    groups: tuple[str, ...]  # a row belongs if its size or difficulty is one of these
    steps: range


def parse_stages(plan: str, total_steps: int) -> list[Stage]:
    """Parse a `plan` such as `easy@150 easy,medium@300 hard`. The final stage runs to `total_steps`."""
    words = plan.split()
    stages: list[Stage] = []
    for stage_number, word in enumerate(words, start=1):
        match = re.fullmatch(r"([\w,]+)" + (r"@(\d+)" if stage_number < len(words) else ""), word)
        if not match:
            raise UserError(
                f"The curriculum stage '{word}' is malformed. Write the plan like 'easy@150 medium@300 hard': "
                "every stage but the final one names its last step."
            )
        first = stages[-1].steps.stop if stages else 1
        last = min(int(match[2]), total_steps) if stage_number < len(words) else total_steps
        if last < first:
            raise UserError(
                f"The curriculum stage '{word}' gets none of the run's {total_steps} steps. Give it at least one."
            )
        stages.append(Stage(tuple(match[1].split(",")), range(first, last + 1)))
    return stages


def order_rows(row_groups: Sequence[set[str]], stages: Sequence[Stage], batch_size: int, seed: int) -> np.ndarray:
    """Return `batch_size` row indices per step of `stages`. A stage uses all its rows before it repeats any."""
    order = []
    for stage_index, stage in enumerate(stages):
        if unknown := [name for name in stage.groups if not any(name in groups for groups in row_groups)]:
            raise UserError(
                f"The curriculum asks for '{unknown[0]}', and no training row has that size or difficulty. "
                f"The data has: {', '.join(sorted(set().union(*row_groups)))}."
            )
        indices = [row for row, groups in enumerate(row_groups) if not groups.isdisjoint(stage.groups)]
        row_count = len(stage.steps) * batch_size
        generator = np.random.default_rng([seed, stage_index])
        epochs = [generator.permutation(indices) for _ in range(-(-row_count // len(indices)))]
        order.append(np.concatenate(epochs)[:row_count])
    return np.concatenate(order)


def build_curriculum_table(files: Sequence[Path], stages: Sequence[Stage], batch_size: int, seed: int) -> pa.Table:
    """Return the rows of `files` in the order that `stages` trains on them."""
    row_groups = [
        set(get_task(row.data_source).get_groups(row.truth, row.extra_info).values())
        for file in files
        for row in rows.iter_rows(file)
    ]
    return rows.concatenate_files(files).take(order_rows(row_groups, stages, batch_size, seed))
