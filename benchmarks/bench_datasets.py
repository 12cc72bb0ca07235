"""Time `data import`, `data split` and `data check` as subprocesses, beside baseline implementations.

python benchmarks/bench_datasets.py [--rows N] [--check TRAIN TEST ...]
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from random import Random
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from data_builders.countdown.prompts import render_prompt
from data_builders.countdown.puzzle import Puzzle
from data_builders.task import PromptStyle, get_task
from verl_puzzles.core.environment import NO_USAGE_STATISTICS

HUB_DATASET_ROWS = 490_364  # Jiayi-Pan/Countdown-Tasks-3to4


def write_puzzles(path: Path, count: int) -> None:
    """Puzzles of three and four numbers in that dataset's columns. Each target is a signed sum, so all are solvable."""
    random = Random(0)
    puzzles: list[dict[str, Any]] = []
    while len(puzzles) < count:
        numbers = random.choices(range(1, 100), k=random.choice((3, 4)))
        target = sum(number * random.choice((-1, 1)) for number in numbers)
        if 10 <= target <= 100:
            puzzles.append({"target": target, "nums": numbers})
    pq.write_table(pa.Table.from_pylist(puzzles), path)


def split_with_datasets(source: Path, out: Path) -> None:
    """What a verl preprocessing script does. It checks nothing and solves nothing."""
    import datasets

    def to_row(puzzle: dict[str, Any], index: int) -> dict[str, Any]:
        truth = {"numbers": puzzle["nums"], "target": puzzle["target"]}
        key = f"42:{','.join(map(str, sorted(puzzle['nums'])))}"
        held_out = int(hashlib.sha256(key.encode()).hexdigest()[:8], 16) % 100 >= 90
        return {
            "data_source": "countdown",
            "prompt": [{"role": "user", "content": render_prompt(Puzzle(**truth), PromptStyle.CHAT)}],
            "reward_model": {"style": "rule", "ground_truth": json.dumps(truth)},
            "extra_info": {"split": "validation" if held_out else "train", "index": index},
        }

    datasets.disable_progress_bars()
    puzzles = datasets.load_dataset("parquet", data_files=str(source), cache_dir=str(out / "cache"))["train"]
    rows = puzzles.map(to_row, with_indices=True)
    for split in ("train", "validation"):
        kept = rows.filter(lambda info, split=split: info["split"] == split, input_columns="extra_info")
        kept.to_parquet(out / f"{split}.parquet")


def compare_all_leak_keys(files: list[Path]) -> None:
    """The plain leak check: decode every row and make its exact keys."""
    keys = []
    for file in files:
        table = pq.read_table(file, columns=["data_source", "reward_model.ground_truth"])
        rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
        keys.append(
            {key for source, truth in rows for key in get_task(source).get_leak_keys(json.loads(truth)).items()}
        )
    set.intersection(*keys)


def time_command(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "verl_puzzles", "data", *map(str, arguments)], check=True, stdout=sys.stderr)
    return time.perf_counter() - start


def print_result(label: str, seconds: float, baseline: str, start_time: float) -> None:
    baseline_seconds = time.perf_counter() - start_time
    print(f"{label}: {seconds:.1f} s; {baseline}: {baseline_seconds:.1f} s; ratio {baseline_seconds / seconds:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=HUB_DATASET_ROWS)
    parser.add_argument("--check", type=Path, nargs="+", help="time only `data check`, on these leak-free files")
    options = parser.parse_args()
    if options.check:
        seconds, start_time = time_command("check", *options.check), time.perf_counter()
        compare_all_leak_keys(options.check)
        print_result("check", seconds, "exact keys for every row", start_time)
        return

    os.environ.update(NO_USAGE_STATISTICS)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_puzzles(directory / "puzzles.parquet", options.rows)
        import_seconds = time_command("import", directory / "puzzles.parquet", "--out", directory / "imported")
        split_seconds = time_command("split", directory / "imported/puzzles.parquet", "--out", directory / "split")
        print(f"{options.rows:,} rows: import {import_seconds:.1f} s, split {split_seconds:.1f} s")
        start_time = time.perf_counter()
        split_with_datasets(directory / "puzzles.parquet", directory / "baseline")
        print_result(
            "import and split", import_seconds + split_seconds, "datasets map and filter, with no solving", start_time
        )


if __name__ == "__main__":
    main()
