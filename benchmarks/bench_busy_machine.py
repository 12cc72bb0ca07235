"""What one other busy process costs the CPU profile in training, `eval` and `prm`. Run it on an idle machine.

GOMP_SPINCOUNT=300000 gives OpenMP's own default, for comparison.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from verl_puzzles.core.run_directory import RunDirectory

COMMAND = [sys.executable, "-m", "verl_puzzles"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TIMED_STEPS = 4


@contextmanager
def run_busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def time_training(directory: Path) -> tuple[float, float]:
    """Return the median seconds of a step on the idle and on the busy machine, from one launch."""
    run = RunDirectory(directory / "run")
    reward = Path(__file__).resolve().with_name("training_reward.py")
    overrides = [f"reward.custom_reward_function.path={reward}", "actor_rollout_ref.actor.optim.lr=1e-9"]
    overrides += ["data.shuffle=false", "trainer.val_before_train=false", "trainer.test_freq=-1"]
    environment = os.environ | {"RUN_DIR": str(run.root), "DATA_DIR": str(directory / "data")}

    def wait_for_step(step: int) -> None:
        while step not in run.read_metrics():
            if process.poll() is not None:
                sys.exit("The trainer ended early.")
            time.sleep(0.2)

    command = [*COMMAND, "train", "countdown/smollm2_135m", *overrides]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for_step(1 + TIMED_STEPS)
            with run_busy_process():
                wait_for_step(1 + 2 * TIMED_STEPS)
        finally:
            process.terminate()
    seconds = [metrics["timing_s/step"] for metrics in run.read_metrics().values()][1:]
    return median(seconds[:TIMED_STEPS]), median(seconds[TIMED_STEPS : 2 * TIMED_STEPS])


def time_command(directory: Path, *arguments: str | Path) -> tuple[float, float]:
    """Return the wall time of a command on the idle and on the busy machine."""
    seconds = []
    for name, load in (("idle", nullcontext()), ("busy", run_busy_process())):
        with load:
            start_time = time.perf_counter()
            subprocess.run([*COMMAND, *arguments, "--out", directory / name], check=True, capture_output=True)
            seconds.append(time.perf_counter() - start_time)
    return seconds[0], seconds[1]


def main(parts: Annotated[list[str] | None, typer.Option("--part", help="train, eval or prm.")] = None) -> None:
    with TemporaryDirectory() as name:
        directory = Path(name)
        build = [*COMMAND, "data", "countdown", "--out", directory / "data", "--prompt-style", "few_shot"]
        subprocess.run(build, check=True, capture_output=True)
        generation = ["--model", MODEL, "--data", directory / "data/dev200.parquet", "--raw", "--max-tokens", "20"]
        rollouts = ["--limit", "8", "--attempts", "4", "--continuations", "8", "--stop", "</answer>"]
        benchmarks = {
            "train": lambda: time_training(directory),
            "eval": lambda: time_command(directory / "eval", "eval", *generation),
            "prm": lambda: time_command(directory / "prm", "prm", "rollouts", *generation, *rollouts),
        }
        for part in parts or benchmarks:
            idle, busy = benchmarks[part]()
            print(f"{part}: idle {idle:.1f} s, busy {busy:.1f} s, {busy / idle:.2f}x", flush=True)


if __name__ == "__main__":
    typer.run(main)
