"""The migration of run.json from format version 1."""

import json

import pytest

from data_builders.errors import UserError
from tests.released import RL_OVERRIDES, unpack_release
from verl_puzzles.core.run_directory import RunDirectory
from verl_puzzles.training.config import compose_rl_config
from verl_puzzles.training.export import export_checkpoint
from verl_puzzles.training.record import check_same_run, create_record
from verl_puzzles.training.verl_ext.checkpoints import find_latest_checkpoint


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return unpack_release(tmp_path_factory.mktemp("release"))


def test_only_choices_remain_and_the_file_is_unchanged(release):
    run = RunDirectory(release / "run")
    record, stored = run.read_record(), json.loads(run.record_file.read_text())
    assert (stored["format_version"], record["format_version"]) == (1, 2)
    assert len(record["settings"]) < 50 < 400 < len(stored["fixed_settings"])
    assert record["settings"]["actor_rollout_ref.actor.optim.lr"] == 0.01
    assert "verl_puzzles" not in json.dumps(record["settings"])
    assert run.read_generation_config().reward_path == str(release / "reward.py")


@pytest.mark.parametrize("name", ["run", "value-run"])
def test_a_released_checkpoint_exports_to_the_released_adapter(release, tmp_path, name):
    run = RunDirectory(release / name)
    export_checkpoint(run, find_latest_checkpoint(run), tmp_path / "adapter", merge=False)
    weights = [
        (directory / "adapter_model.safetensors").read_bytes() for directory in (run.adapter, tmp_path / "adapter")
    ]
    assert weights[0] == weights[1]


def test_a_released_run_whose_choices_equal_verls_defaults_is_the_same_run(tmp_path, monkeypatch):
    """42 is verl's default seed. The adapter path is relative, as the user typed it."""
    monkeypatch.chdir(unpack_release(tmp_path))
    run, adapter_key = RunDirectory(tmp_path / "run"), "actor_rollout_ref.model.lora_adapter_path"
    stored = json.loads(run.record_file.read_text())
    seeds = {key: 42 for key, value in stored["fixed_settings"].items() if key.endswith(".seed") and value == 0}
    stored["fixed_settings"] |= seeds | {adapter_key: "run/adapter"}
    run.record_file.write_text(json.dumps(stored))
    overrides = ["algorithm=maxrl", "template=raw", "puzzles.stop=['</answer>']", f"{adapter_key}=run/adapter"]
    overrides += ["puzzles.run_dir=run", "data.train_files=data/pool.parquet", "data.val_files=data/dev200.parquet"]
    overrides += ["reward.custom_reward_function.path=reward.py", "actor_rollout_ref.actor.optim.lr_warmup_steps=10"]
    overrides += ["+reward.custom_reward_function.reward_kwargs.profile=binary", *RL_OVERRIDES]

    def check_seed(seed):
        config = compose_rl_config([*overrides, f"puzzles.seed={seed}"])
        check_same_run(run, create_record(config, stored["model_identity"], 4), config)

    check_seed(42)
    with pytest.raises(UserError, match=r"puzzles\.seed \(42 against 7\)"):
        check_seed(7)
