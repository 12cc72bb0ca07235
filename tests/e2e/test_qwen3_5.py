"""The from-base recipe on a tiny composite Qwen3.5, through a curriculum boundary and a resume."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from data_builders.rows import iter_rows
from tests.e2e.launching import TINY_RUN, Launch, run_cli

pytestmark = pytest.mark.launch

RECIPE = "countdown/qwen3_5_0_8b_base"
OVERRIDES = [*TINY_RUN, "actor_rollout_ref.actor.optim.lr_warmup_steps=10", "trainer.save_freq=3"]


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_qwen3_5, data_root):
    """Trains to the end, loses its last checkpoint to a truncated file, and so resumes in the middle of stage two."""
    run_dir = tmp_path_factory.mktemp("launch") / "run"
    variables = {"MODEL_PATH": tiny_qwen3_5, "DATA_ROOT": data_root, "DATASET": "pool", "STEPS": 6}
    variables["CURRICULUM"] = "easy@2 medium@4 hard"
    with Launch.start(RECIPE, run_dir, OVERRIDES, **variables) as first:
        assert first.finish() == 0, first.output
    shutil.copytree(first.run.rollouts, run_dir.parent / "uninterrupted")
    optimizer = first.run.checkpoints / "global_step_6/actor/optim_world_size_1_rank_0.pt"
    optimizer.write_bytes(optimizer.read_bytes()[:1000])
    with Launch.start(RECIPE, run_dir, OVERRIDES, **variables) as second:
        assert second.finish() == 0, second.output
    assert "global_step_6 is unfinished or damaged" in second.output
    assert "Resuming from step 3 " in second.output
    assert "Exported step 6" in second.output
    return second.run


def read_puzzle_ids(directory, step):
    return {
        json.loads(json.loads(line)["gts"])["id"] for line in (directory / f"{step}.jsonl").read_text().splitlines()
    }


def test_each_step_trains_on_its_stage_across_the_resume(run, data_root):
    pool = iter_rows(data_root / "countdown-plain/pool.parquet")
    difficulty = {row.id: row.extra_info["difficulty"] for row in pool}
    for step, expected in enumerate(["easy", "easy", "medium", "medium", "hard", "hard"], start=1):
        assert {difficulty[puzzle] for puzzle in read_puzzle_ids(run.rollouts, step)} == {expected}
        assert read_puzzle_ids(run.rollouts, step) == read_puzzle_ids(run.root.parent / "uninterrupted", step)
    assert [run.read_metrics()[step]["train/stage"] for step in range(1, 7)] == [1, 1, 2, 2, 3, 3]


def test_learning_rate_and_optimizer_continue(run):
    assert [run.read_metrics()[step]["actor/lr"] for step in range(1, 7)] == pytest.approx(
        [n / 1000 for n in range(1, 7)]
    )
    optimizer = torch.load(run.checkpoints / "global_step_6/actor/optim_world_size_1_rank_0.pt")
    assert {int(state["step"]) for state in optimizer["state"].values()} == {6}


def test_vllm_agrees_with_the_actor_and_kl_is_on(run):
    assert all(run.read_metrics()[step]["training/rollout_probs_diff_mean"] < 0.004 for step in range(1, 7))
    last = run.read_metrics()[6]
    assert last["actor/kl_loss"] > 1e-4
    assert last["rollout_corr/k3_kl"] < last["actor/kl_loss"] / 10  # nearer to the adapter than the base is


def test_export_adapts_both_kinds_of_layer_and_reinitialises_nothing(run, tiny_qwen3_5, tmp_path):
    adapter = load_file(run.adapter / "adapter_model.safetensors")
    trained = [name for name, tensor in adapter.items() if "lora_B" in name and tensor.any()]
    assert any("linear_attn" in name for name in trained) and any("self_attn" in name for name in trained)
    assert not [name for name in adapter if "visual" in name]

    result = run_cli("export", run.root, "--out", tmp_path / "merged", "--merge")
    assert result.returncode == 0, result.stderr
    base, merged = (load_file(directory / "model.safetensors") for directory in (tiny_qwen3_5, tmp_path / "merged"))
    assert merged.keys() == base.keys()
    changed = {name for name in base if not torch.equal(base[name], merged[name])}
    assert len(changed) == len(trained)
    expected = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(tiny_qwen3_5), run.adapter)
    reloaded = AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(reloaded.state_dict(), expected.merge_and_unload().state_dict())
