"""A few steps of a recipe through test_frequency command that a user would run, with their time and memory."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import pyarrow.parquet as pq
import yaml

from data_builders import rows
from data_builders.errors import UserError
from data_builders.files import write_json
from verl_puzzles.core.gpus import query_gpus
from verl_puzzles.core.run_directory import RunDirectory

FORMAT_VERSION = 1
STEPS_BEFORE_RESUME, STEPS = 2, 4  # each launch's first step is warm-up
SAMPLE_ROWS = 32
COMMAND = [sys.executable, "-m", "verl_puzzles"]


class StageRunner:
    """Runs commands, and records their wall times and the machine's peak memory."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.peak_host_gib = self.peak_gpu_gib = 0.0

    def run_stage(self, name: str, *arguments: str | Path, **variables: str) -> None:
        print(f"== {name}", flush=True)
        start_time = time.monotonic()
        with subprocess.Popen([*COMMAND, *arguments], env=os.environ | variables) as process:
            while process.poll() is None:
                self.peak_host_gib = max(self.peak_host_gib, psutil.virtual_memory().used / 2**30)
                self.peak_gpu_gib = max([self.peak_gpu_gib, *(int(n) / 1024 for n in query_gpus("memory.used"))])
                time.sleep(1)
        if process.returncode:
            raise UserError(f"Acceptance failed at '{name}'. The message above names the cause.")
        self.seconds[name] = round(time.monotonic() - start_time, 1)


def run_acceptance(recipe: str, overrides: Sequence[str], out: Path) -> str:
    """Run `recipe` with `overrides` in the new directory `out`, and write acceptance.json. Return a summary."""
    if out.exists():
        raise UserError(f"{out} exists. Choose a new directory, so that nothing is reused from an earlier attempt.")
    run, train = RunDirectory(out / "run"), ["train", recipe, *overrides]
    variables = os.environ | {"RUN_DIR": str(run.root), "DRY_RUN": "1"}
    dry_run = subprocess.run([*COMMAND, *train], env=variables, stdout=subprocess.PIPE)
    if dry_run.returncode:
        raise UserError("Acceptance failed at the preflight. The message above names the cause.")
    full_config = yaml.safe_load(dry_run.stdout)

    stages = StageRunner()
    short_overrides = [
        f"data.val_max_samples={SAMPLE_ROWS}",
        "puzzles.curriculum=null",
        "trainer.val_before_train=false",
    ]
    short_overrides += [
        f"actor_rollout_ref.actor.optim.{setting}"
        for setting in ("lr_scheduler_type=constant", "lr_warmup_steps_ratio=0")
    ]
    for name, steps in (("train", STEPS_BEFORE_RESUME), ("resume", STEPS)):
        stages.run_stage(
            name, *train, *short_overrides, f"trainer.total_training_steps={steps}", RUN_DIR=str(run.root), DRY_RUN="0"
        )
    stages.run_stage("export", "export", run.root, "--out", out / "adapter")
    validation = pq.read_table(full_config["data"]["val_files"][0])
    rows.write_table(out / "sample.parquet", validation[:: max(1, len(validation) // SAMPLE_ROWS)])
    stages.run_stage("evaluate", "eval", run.root, "--data", out / "sample.parquet", "--greedy")
    stages.run_stage("report", "report", run.root)

    result = _summarize_run(run, full_config, stages)
    write_json(out / "acceptance.json", result)
    return (
        f"Accepted: {result['seconds_per_step']:.1f} s a step, so about {result['projected_hours']:.2g} hours for "
        f"{result['full_run_steps']} steps. See {out / 'acceptance.json'}."
    )


def _summarize_run(run: RunDirectory, full_config: dict[str, Any], stages: StageRunner) -> dict[str, Any]:
    record, metrics = run.read_record(), run.read_metrics()
    step_seconds = fmean(metrics[step]["timing_s/step"] for step in (STEPS_BEFORE_RESUME, STEPS))
    steps, test_frequency = full_config["trainer"]["total_training_steps"], full_config["trainer"]["test_freq"]
    validation_rows = sum(file["rows"] for file in record["data"]["validation"])
    if full_config["data"]["val_max_samples"] > 0:
        validation_rows = min(validation_rows, full_config["data"]["val_max_samples"])
    # Scaled by rows, which overstates it on a GPU: 32 rows do not fill a batch.
    validation_seconds = metrics[STEPS].get("timing_s/testing", 0) * max(1, validation_rows / SAMPLE_ROWS)
    validation_count = 1 + -(-steps // test_frequency) if test_frequency > 0 else 0
    overhead_seconds = stages.seconds["train"] - STEPS_BEFORE_RESUME * step_seconds
    return {
        "format_version": FORMAT_VERSION,
        "recipe": record["recipe"],
        "model": record["policy"]["model"],
        "hardware": {
            "profile": record["hardware"],
            "gpus": query_gpus("name"),
            "cpu_cores": len(os.sched_getaffinity(0)),
            "host_memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        },
        "versions": record["versions"],
        "peak_memory_gib": {"host": round(stages.peak_host_gib, 1), "gpu": round(stages.peak_gpu_gib, 1)},
        "stage_seconds": stages.seconds,
        "seconds_per_step": round(step_seconds, 2),
        "full_run_steps": steps,
        "projected_hours": round(
            (overhead_seconds + steps * step_seconds + validation_count * validation_seconds) / 3600, 2
        ),
    }
