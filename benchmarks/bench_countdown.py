"""Time the Countdown commands beside a plain `Fraction` subset table.

    python benchmarks/bench_countdown.py [splits] [solver] [files]

Times are CPU seconds, so other work on the machine disturbs them little. Command times include startup.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from fractions import Fraction
from itertools import combinations_with_replacement, islice
from pathlib import Path
from random import Random
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from data_builders.countdown.solver import solve
from data_builders.countdown.task import TASK
from data_builders.rows import read_rows

IMPORTED_ROWS = 490_364  # as many as Jiayi-Pan/Countdown-Tasks-3to4


def build_subset_table(numbers: list[int]) -> dict[Fraction, str]:
    """The baseline: for each subset, every reachable value with one witness."""
    tables = {1 << index: {Fraction(number): str(number)} for index, number in enumerate(numbers)}
    for subset in range(1, 1 << len(numbers)):
        table = tables.setdefault(subset, {})
        part = (subset - 1) & subset
        while part > subset ^ part:  # each unordered cut once
            for a, left in tables[part].items():
                for b, right in tables[subset ^ part].items():
                    table.setdefault(a + b, f"({left}+{right})")
                    table.setdefault(a * b, f"({left}*{right})")
                    table.setdefault(a - b, f"({left}-{right})")
                    table.setdefault(b - a, f"({right}-{left})")
                    if b:
                        table.setdefault(a / b, f"({left}/{right})")
                    if a:
                        table.setdefault(b / a, f"({right}/{left})")
            part = (part - 1) & subset
    return tables[(1 << len(numbers)) - 1]


def time_call(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


def time_command(*arguments: object) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "verl_puzzles", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def print_result(label: str, elapsed: float, baseline: float | None = None) -> None:
    comparison = f"  baseline {baseline * 1000:9.2f} ms  {baseline / elapsed:7.1f}x" if baseline else ""
    print(f"{label:<58}{elapsed * 1000:10.2f} ms{comparison}", flush=True)


def bench_splits(directory: Path) -> None:
    """The baseline only finds the reachable targets: it hashes, rates and writes nothing."""
    fours = islice(combinations_with_replacement(range(1, 26), 4), 0, 20_000, 20)
    multisets = [*combinations_with_replacement(range(1, 51), 3), *fours]
    baseline, _ = time_call(
        lambda: [sum(value.denominator == 1 for value in build_subset_table(list(m))) for m in multisets]
    )
    runs = sorted(time_command("data", "countdown", "--out", directory / str(run)) for run in range(5))
    print_result("data countdown, median of 5", runs[2], baseline)


def bench_solver(_: Path) -> None:
    random = Random(0)
    for size, max_number, repeats in ((3, 100, 200), (4, 100, 30), (5, 100, 5), (5, 10**20, 2), (6, 100, 1)):
        elapsed = baseline = 0.0
        for _repeat in range(repeats):
            numbers, target = [random.randint(1, max_number) for _ in range(size)], random.randint(10, 999)
            table_seconds, table = time_call(build_subset_table, numbers)
            seconds, solution = time_call(solve, numbers, target)  # the first call of a size also builds its plan
            if (solution is not None) != (target in table):
                sys.exit(f"The two solvers disagree on {numbers} and {target}.")
            elapsed, baseline = elapsed + seconds / repeats, baseline + table_seconds / repeats
        print_result(f"solve(), {size} numbers up to {max_number:.3g}", elapsed, baseline)
    print_result("verl-puzzles solve, 6 numbers", time_command("solve", 25, 50, 75, 100, 3, 6, "--target", 952))


def bench_files(directory: Path) -> None:
    for size, count in ((4, 1000), (5, 1000), (6, 100)):
        options = "--name", f"size{size}", "--size", size, "--count", count
        print_result(
            f"data generate, {count:,} of {size} numbers",
            time_command("data", "generate", "--out", directory, *options),
        )
        truths = [row.truth for row in read_rows(directory / f"size{size}.parquet")]
        print_result("  guessing baselines of that file", time_call(compute_baselines, truths)[0])

    random = Random(0)
    numbers = [random.choices(range(1, 101), k=random.choice((3, 4))) for _ in range(IMPORTED_ROWS)]
    targets = [abs(first + sum(random.choice((n, -n)) for n in rest)) for first, *rest in numbers]  # all solvable
    pq.write_table(pa.table({"nums": numbers, "target": targets}), directory / "big.parquet")
    out = directory / "imported"
    print_result(
        f"data import, {IMPORTED_ROWS:,} rows", time_command("data", "import", directory / "big.parquet", "--out", out)
    )
    print_result(
        "data split, the same rows", time_command("data", "split", out / "big.parquet", "--out", directory / "split")
    )


def compute_baselines(truths: list[dict[str, Any]]) -> list[tuple[float, int]]:
    return [(TASK.compute_random_accuracy(truth), len(TASK.get_solving_patterns(truth))) for truth in truths]


def main() -> None:
    parts = {part.__name__.removeprefix("bench_"): part for part in (bench_splits, bench_solver, bench_files)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"no part named {', '.join(sorted(unknown))}")
    for name in chosen:
        with tempfile.TemporaryDirectory() as directory:
            parts[name](Path(directory))


if __name__ == "__main__":
    main()
