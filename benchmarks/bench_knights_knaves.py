"""Time `verl-puzzles data knights-knaves` beside reasoning_gym's own generator.

The build runs as a command: startup, checks and writing included. The stock generator would take hours, so
it is timed on the first items of every cell and scaled by the number of items that the build drew from that cell.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from data_builders.knights_knaves.cells import Cell
from data_builders.knights_knaves.generator import generate_puzzle, import_library_module


class Build(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: int
    cells: list[dict[str, Any]]


def time_build(options: list[str]) -> Build:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "verl_puzzles", "data", "knights-knaves", "--out", out, *options]
        before, peak = os.times(), 0
        process = psutil.Popen(command, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            peak = max(peak, _get_resident_bytes(process))
            time.sleep(0.05)
        after = os.times()
        if process.returncode:
            sys.exit(process.returncode)
        cpu = after.children_user + after.children_system - before.children_user - before.children_system
        cells = json.loads((Path(out) / "stats.json").read_bytes())["cells"]
        return Build(after.elapsed - before.elapsed, cpu, peak >> 20, cells)


def _get_resident_bytes(process: psutil.Process) -> int:
    try:
        return sum(member.memory_info().rss for member in (process, *process.children(recursive=True)))
    except psutil.NoSuchProcess:
        return 0


def estimate_stock(cells: list[dict[str, Any]], items: int) -> tuple[float, float]:
    """CPU seconds for the same draws, and the standard error of that estimate."""
    stock = import_library_module()
    total = variance = 0.0
    for entry in cells:
        cell, cell_seed = Cell(*(entry[name] for name in Cell._fields)), entry["cell_seed"]
        dataset = stock.KnightsKnavesDataset(stock.KnightsKnavesConfig(*cell, seed=cell_seed))
        seconds = []
        for index in range(items):
            start = time.process_time()
            item = dataset[index]
            seconds.append(time.process_time() - start)
            puzzle = generate_puzzle(cell, cell_seed, index)
            if (item["question"], item["answer"]) != (puzzle.question, puzzle.answer):
                sys.exit(f"Item {index} of the cell of {cell} differs from reasoning_gym's.")
        total += entry["draws"] * statistics.mean(seconds)
        variance += entry["draws"] ** 2 * statistics.variance(seconds) / items
    return total, variance**0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other option goes to the build command.")
    parser.add_argument("--items", type=int, default=3, help="stock items to time in each cell; 0 for the build alone")
    arguments, build_options = parser.parse_known_args()
    if arguments.items == 1:
        parser.error("--items needs 2 or more, for the standard error")

    build = time_build(build_options)
    rows = sum(cell["train"] + cell["eval"] for cell in build.cells)
    print(
        f"verl-puzzles: {rows:,} rows in {build.wall_seconds:.1f} s, {build.cpu_seconds:.1f} CPU s, "
        f"{build.peak_megabytes} MB at most over all processes"
    )
    if arguments.items:
        seconds, error = estimate_stock(build.cells, arguments.items)
        print(f"reasoning_gym: {seconds:,.0f} ± {error:,.0f} CPU s, from {arguments.items} items a cell")
        print(f"ratio per core: {seconds / build.cpu_seconds:,.0f} ± {error / build.cpu_seconds:,.0f}")


if __name__ == "__main__":
    main()
