"""Dynamic sampling on one node, and the stop on NaN logits."""

import json
import shutil
from collections import defaultdict

import pytest
from safetensors.torch import load_file, save_file

from tests.e2e.launching import TINY_RUN, Launch

pytestmark = pytest.mark.full

RECIPE = "countdown/smollm2_135m"
BATCH_SIZE, STEPS = 16, 6


def test_the_last_round_of_dynamic_sampling_keeps_every_group_with_signal(tmp_path, tiny_qwen3, data_root):
    # Pairs of one-token responses: most groups have no signal, so dynamic sampling reaches its bound.
    overrides = [*TINY_RUN, "data.max_response_length=1", "actor_rollout_ref.rollout.n=2"]
    overrides += [f"data.train_batch_size={BATCH_SIZE}", "actor_rollout_ref.actor.optim.lr=1e-5"]
    variables = {"MODEL_PATH": tiny_qwen3, "DATA_ROOT": data_root, "DYNAMIC_SAMPLING": 3, "STEPS": STEPS}
    with Launch.start(RECIPE, tmp_path / "run", overrides, **variables) as launch:
        assert launch.finish() == 0, launch.output
    signal_counts = []
    for step in range(1, STEPS + 1):
        metrics, scores = launch.run.read_metrics()[step], defaultdict(set)
        for line in map(json.loads, (launch.run.rollouts / f"{step}.jsonl").read_text().splitlines()):
            scores[line["gts"]].add(line["score"])
        group_count = metrics["train/tokens_generated"] / 2
        signal_counts.append(round(group_count * (1 - metrics["train/no_signal_groups"])))
        assert len(scores) == BATCH_SIZE < group_count < 4 * BATCH_SIZE
        assert sum(len(values) > 1 for values in scores.values()) == min(BATCH_SIZE, signal_counts[-1])
    assert sum(0 < count < BATCH_SIZE for count in signal_counts) >= 3  # steps in which the selection matters


def test_nan_logits_stop_the_run(tmp_path, tiny_qwen3, data_root):
    weights_file = shutil.copytree(tiny_qwen3, tmp_path / "model") / "model.safetensors"
    weights = load_file(weights_file)
    save_file(
        weights | {"model.norm.weight": weights["model.norm.weight"] * float("nan")}, weights_file, {"format": "pt"}
    )
    with Launch.start(
        RECIPE, tmp_path / "run", TINY_RUN, MODEL_PATH=weights_file.parent, DATA_ROOT=data_root
    ) as launch:
        assert launch.finish() == 1
    assert "logits are NaN" in launch.output
    assert not launch.run.read_metrics()
