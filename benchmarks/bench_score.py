"""Time `verl-puzzles score`, start-up included, beside the plain script that one would otherwise write.

The script uses the same verifier, writes a record for each completion and prints the accuracy. It makes no interval,
baseline or breakdown. Each figure is the CPU time of an entire process, the best of several.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from data_builders.rows import Row, read_rows

COMMAND = [sys.executable, "-m", "verl_puzzles"]
THOUGHT = "Let me work through the possibilities one at a time and check each of them. " * 6
PLAIN_SCRIPT = """
import json, sys
import pyarrow.parquet as pq
from reward_fns import compute_score

rows = {row["extra_info"]["id"]: row for row in pq.read_table(sys.argv[1]).to_pylist()}
right = []
with open(sys.argv[2]) as lines, open(sys.argv[3], "w") as out:
    for line in lines:
        answer = json.loads(line)
        row = rows[answer["id"]]
        result = compute_score(row["data_source"], answer["completion"], row["reward_model"]["ground_truth"])
        right.append(result["acc"])
        out.write(json.dumps(answer | result) + "\\n")
print(sum(right) / len(right))
"""


def make_random_answer(rng: random.Random, row: Row) -> str:
    """A well-formed guess: the slowest kind to score, and seldom the same twice."""
    if "numbers" in row.truth:
        first, *others = rng.sample(row.truth["numbers"], len(row.truth["numbers"]))
        expression = str(first) + "".join(f" {rng.choice('+-*/')} {number}" for number in others)
        return f"{THOUGHT}<answer>{expression}</answer>"
    roles = [row.truth["knight_knave_terms"][role] for role in ("a_knight", "a_knave")]
    claims = ", ".join(f"{name} is {rng.choice(roles)}" for name in row.truth["names"])
    return f"{THOUGHT}\\boxed{{{claims}}}"


def measure_cpu_seconds(command: list[str | Path]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def benchmark_file(directory: Path, data: Path, samples: int, repeats: int) -> str:
    rng, rows, completions = random.Random(0), read_rows(data), directory / "completions.jsonl"
    with completions.open("w") as file:
        for row in rows:
            file.writelines(
                json.dumps({"id": row.id, "completion": make_random_answer(rng, row)}) + "\n" for _ in range(samples)
            )
    options: list[str | Path] = [
        "--data",
        data,
        "--completions",
        completions,
        "--out",
        directory / "out",
        "--overwrite",
    ]
    score_seconds = min(measure_cpu_seconds([*COMMAND, "score", *options]) for _ in range(repeats))
    script: list[str | Path] = [sys.executable, "-c", PLAIN_SCRIPT, data, completions, directory / "plain.jsonl"]
    plain_seconds = min(measure_cpu_seconds(script) for _ in range(repeats))
    count = len(rows) * samples
    name = f"{data.parent.name}/{data.stem}, {len(rows):,} x {samples}"
    baseline = f"plain script {plain_seconds:>6.2f} s   ratio {plain_seconds / score_seconds:.2f}"
    return f"{name:<40} {score_seconds:>6.2f} s {count / score_seconds:>9,.0f}/s   {baseline}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        countdown, knights = directory / "countdown", directory / "knights-knaves"
        measure_cpu_seconds([*COMMAND, "data", "countdown", "--out", countdown])
        sizes = ["--n-people", "3,4,5,6,7", "--train-per-n", "10", "--eval-per-n", "200"]
        measure_cpu_seconds([*COMMAND, "data", "knights-knaves", "--out", knights, *sizes])
        for data, samples in (
            (countdown / "dev200.parquet", 1),
            (countdown / "test_id.parquet", 16),
            (countdown / "test_id.parquet", 256),
            (countdown / "test_ood_4.parquet", 128),
            (knights / "eval.parquet", 128),
        ):
            print(benchmark_file(directory, data, samples, repeats), flush=True)


if __name__ == "__main__":
    main()
