"""Seconds a training step on the CPU profile: ours, stock verl and TRL, in turn. Run it on an idle machine."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median
from tempfile import mkdtemp
from typing import Annotated, Any

import psutil
import typer

from data_builders.files import write_json
from verl_puzzles.core.environment import get_model_environment
from verl_puzzles.core.run_directory import RunDirectory

PARTS = Path(__file__).resolve().parent
COMMAND = [sys.executable, "-m", "verl_puzzles"]
TRL = "trl==1.21.0"
SAMPLES = 8
PHASES = ("gen", "old_log_prob", "update_actor", "update_weights")
FIXED_POLICY = [
    f"reward.custom_reward_function.path={PARTS / 'training_reward.py'}",
    "actor_rollout_ref.actor.optim.lr=1e-9",
    f"actor_rollout_ref.rollout.n={SAMPLES}",
    "data.shuffle=false",
    "trainer.val_before_train=false",
    "trainer.test_freq=-1",
    "trainer.save_freq=1000",
]
TUNED_STOCK_OVERRIDES = [
    "algorithm.rollout_correction.bypass_mode=true",  # no old-log-prob pass
    "actor_rollout_ref.model.use_fused_kernels=true",  # no Python loop over tokens
    "trainer.v1.sampler.poll_interval=0.05",
]


@dataclass(frozen=True)
class Workload:
    recipe: str
    prompts: int
    new_tokens: int
    prompt_style: str = ""  # of a Countdown workload
    variables: dict[str, str] = field(default_factory=dict)


WORKLOADS = {
    "countdown_short": Workload("countdown/smollm2_135m", 4, 32, "few_shot"),
    "countdown_long": Workload("countdown/smollm2_135m", 2, 256, "chat"),
    "knk": Workload("knights_knaves/smollm2_135m", 2, 128, variables={"N_PEOPLE": "5", "TRAIN_PER_N": "100"}),
}
TRAINERS = {
    "ours": {},
    "ours_with_stop": {"STOP_AT_ANSWER": "1"},
    "stock_verl": {"TRAINER": "stock"},
    "stock_verl_with_our_cpu_kernels": {"TRAINER": "stock", "VERL_PUZZLES_CPU_KERNELS": "1"},
    "trl": {},
}


def get_recipe_command(workload: Workload, trainer: str, data_root: Path) -> list[str]:
    overrides = [f"data.train_batch_size={workload.prompts}", f"data.max_response_length={workload.new_tokens}"]
    if style := workload.prompt_style:
        data = data_root / f"countdown-{style}"
        if not data.exists():
            build = [*COMMAND, "data", "countdown", "--out", str(data), "--prompt-style", style]
            subprocess.run(build, check=True, capture_output=True)
        overrides += [f"data.train_files={data}/test_id.parquet", f"template={'chat' if style == 'chat' else 'raw'}"]
    else:
        overrides += ["data.max_prompt_length=1024", "template=chat"]  # the dataset's prompt, so that it reasons
    stock = TUNED_STOCK_OVERRIDES if trainer.startswith("stock") else []
    return [*COMMAND, "train", workload.recipe, *FIXED_POLICY, *overrides, *stock]


def install_trl(work_directory: Path) -> Path:
    """Into a directory of its own: verl fails to load a model when it can import this TRL."""
    uv = shutil.which("uv") or str(Path(sys.executable).with_name("uv"))
    install = [uv, "pip", "install", "--quiet", "--python", sys.executable, "--no-deps", "--compile-bytecode"]
    subprocess.run([*install, "--target", str(work_directory / "trl"), TRL], check=True)
    return work_directory / "trl"


def measure_training(
    command: list[str], variables: dict[str, str], run: RunDirectory, steps: int, rollouts: int
) -> dict[str, Any]:
    """Runs one warm-up step and `steps` timed ones, then stops the trainer."""
    idle_memory, peak_memory, start_time, first_step_at = psutil.virtual_memory().used, 0, time.monotonic(), 0.0
    log_file = run.root.with_suffix(".log")
    with log_file.open("wb") as log, subprocess.Popen(command, env=variables, stdout=log, stderr=log) as process:
        try:
            while len(metrics := list(run.read_metrics().values())) <= steps:
                if process.poll() is not None:
                    sys.exit(f"The trainer ended early. See {log_file}.")
                peak_memory = max(peak_memory, psutil.virtual_memory().used - idle_memory)
                first_step_at = first_step_at or (time.monotonic() if metrics else 0)
                time.sleep(0.5)
        finally:
            process.terminate()
    timed = metrics[1 : steps + 1]
    return {
        "seconds_per_step": median(step["timing_s/step"] for step in timed),
        "each_step": [step["timing_s/step"] for step in timed],
        "seconds_by_phase": {name: median(step.get(f"timing_s/{name}", 0) for step in timed) for name in PHASES},
        "startup_seconds": first_step_at - start_time - metrics[0]["timing_s/step"],
        "peak_memory_gb": peak_memory / 1e9,
        "tokens_generated": fmean(step["response_length/mean"] for step in timed) * rollouts,
        "tokens_trained": fmean(step.get("train/tokens_trained", step["perf/total_num_tokens"]) for step in timed),
        "groups_with_signal": fmean(
            compute_signal_fraction(run, number, step) for number, step in enumerate(timed, start=2)
        ),
    }


def compute_signal_fraction(run: RunDirectory, step: int, metrics: dict[str, Any]) -> float:
    if "train/no_signal_groups" in metrics:
        return float(1 - metrics["train/no_signal_groups"])
    scores = defaultdict(set)  # stock verl has no such metric
    for rollout in map(json.loads, (run.rollouts / f"{step}.jsonl").read_bytes().splitlines()):
        scores[rollout["uid"].partition("_")[0]].add(rollout["score"])
    return fmean(len(group) > 1 for group in scores.values())


def main(
    json_file: Annotated[Path | None, typer.Option("--json")] = None,
    workloads: Annotated[list[str] | None, typer.Option("--workload", help="Default: all.")] = None,
    trainers: Annotated[list[str] | None, typer.Option("--trainer", help="Default: all. `ours` always runs.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps, after one of warm-up.")] = 3,
) -> None:
    work_directory = Path(mkdtemp(prefix="bench-training-"))
    results: dict[str, dict[str, dict[str, Any]]] = {}
    for name in workloads or WORKLOADS:
        workload, results[name] = WORKLOADS[name], defaultdict(dict)
        for trainer in dict.fromkeys(["ours", *(trainers or TRAINERS)]):
            if trainer == "ours_with_stop" and not workload.prompt_style:
                continue  # Knights and Knaves has no closing tag
            run = RunDirectory(work_directory / f"{name}-{trainer}")
            variables = {
                "HARDWARE": "cpu",
                "STEPS": "100",
                "STOP_AT_ANSWER": "0",
                "ALGORITHM": "grpo",
                "RUN_DIR": str(run.root),
            }
            variables |= {"DATA_ROOT": str(work_directory), **workload.variables, **TRAINERS[trainer]}
            if trainer == "trl":
                command = [
                    sys.executable,
                    str(PARTS / "trl_peer.py"),
                    str(work_directory / f"{name}-ours"),
                    str(run.root),
                ]
                variables |= get_model_environment() | {"PYTHONPATH": str(install_trl(work_directory))}
            else:
                command = get_recipe_command(workload, trainer, work_directory)
            results_row = measure_training(command, {**os.environ, **variables}, run, steps, workload.prompts * SAMPLES)
            for figure, value in results_row.items():
                results[name][figure][trainer] = value
            ratio = results_row["seconds_per_step"] / results[name]["seconds_per_step"]["ours"]
            rounded = json.loads(json.dumps(results_row), parse_float=lambda text: round(float(text), 2))
            print(f"{name}, {trainer}: {ratio:.2f}x our time. {rounded}", flush=True)
            if json_file:
                write_json(json_file, results)


if __name__ == "__main__":
    typer.run(main)
