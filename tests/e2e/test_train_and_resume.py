"""Two real launches of one run on a tiny Qwen3, on both tasks at once: train, stop, resume, export, reload."""

import json
import signal
from ipaddress import ip_address
from statistics import fmean
from types import SimpleNamespace

import psutil
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.e2e.launching import TINY_RUN, Launch, run_cli
from verl_puzzles.training.verl_ext.checkpoints import find_latest_checkpoint

pytestmark = pytest.mark.launch

RECIPE = "knights_knaves/smollm2_135m"
OVERRIDES = [*TINY_RUN, "data.max_prompt_length=2048", "data.val_max_samples=-1", "trainer.save_freq=4"]
OVERRIDES += ["template=chat"]  # the worked examples would be most of the tiny model's tokens
STEPS = 24


@pytest.fixture(scope="module")
def scenario(tmp_path_factory, tiny_qwen3, data_root):
    run_dir = tmp_path_factory.mktemp("launch") / "it's a run"
    variables = {"MODEL_PATH": tiny_qwen3, "DATA_ROOT": data_root, "WITH_COUNTDOWN": 1, "EVAL_PER_N": 3}
    with Launch.start(RECIPE, run_dir, OVERRIDES, STEPS=1000, **variables) as first:
        first.wait_for_step(6)
        listeners = [(name, c.laddr) for name, c in first.list_sockets("inet") if c.status == psutil.CONN_LISTEN]
        first.process.send_signal(signal.SIGINT)
        assert first.finish() == 130, first.output
    stopped_at, early = find_latest_checkpoint(first.run).step, first.run.read_metrics()
    with Launch.start(RECIPE, run_dir, OVERRIDES, STEPS=STEPS, **variables) as second:
        second.wait_until(lambda: "Resuming" in second.output)
        concurrent_launch = run_cli("train", RECIPE, *OVERRIDES, RUN_DIR=run_dir, STEPS=STEPS, **variables)
        assert second.finish() == 0, second.output
    return SimpleNamespace(
        run=second.run,
        first=first,
        second=second,
        listeners=listeners,
        stopped_at=stopped_at,
        early=early,
        concurrent_launch=concurrent_launch,
        again=lambda *more: run_cli("train", RECIPE, *OVERRIDES, *more, RUN_DIR=run_dir, STEPS=STEPS, **variables),
    )


def test_reward_rises_and_vllm_samples_from_the_trained_adapter(scenario):
    metrics = scenario.run.read_metrics()
    rewards = [metrics[step]["critic/score/mean"] for step in range(1, STEPS + 1)]
    assert fmean(rewards[-4:]) > fmean(rewards[:4]) + 0.05
    assert max(metrics[step]["training/rollout_probs_diff_max"] for step in range(1, STEPS + 1)) < 1e-4


def test_every_listener_is_on_loopback(scenario):
    def is_loopback(text):
        address = ip_address(text)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    assert len(scenario.listeners) > 5
    assert [(name, address) for name, address in scenario.listeners if not is_loopback(address.ip)] == []


def test_resume_keeps_earlier_metrics_and_does_not_start_over(scenario):
    assert "The same command resumes" in scenario.first.output
    assert f"Resuming from step {scenario.stopped_at} " in scenario.second.output
    metrics = scenario.run.read_metrics()
    assert list(metrics) == list(range(STEPS + 1))
    assert all(scenario.early[step].items() <= metrics[step].items() for step in range(scenario.stopped_at))
    dumps = [(scenario.run.rollouts / f"{step}.jsonl").read_text().splitlines() for step in range(1, STEPS + 1)]
    assert len({json.loads(line)["gts"] for dump in dumps for line in dump}) == 4 * STEPS


def test_each_data_source_has_a_validation_figure(scenario):
    sources = {name.split("/")[1] for name in scenario.run.read_metrics()[STEPS] if name.startswith("val-core/")}
    assert sources == {"countdown_dev200", "knights_and_knaves_eval_n03", "knights_and_knaves_eval_n04"}


def test_both_tasks_are_trained_on(scenario):
    rollouts = [line for dump in scenario.run.rollouts.glob("*.jsonl") for line in dump.read_text().splitlines()]
    assert 0.25 < sum("statements" in line for line in rollouts) / len(rollouts) < 0.75


def test_a_second_run_on_the_directory_is_refused(scenario):
    assert scenario.concurrent_launch.returncode == 2
    assert "Another run is using" in scenario.concurrent_launch.stderr


def test_a_changed_setting_is_refused_by_name(scenario):
    result = scenario.again("actor_rollout_ref.actor.optim.lr=0.5")
    assert result.returncode == 2
    assert "actor_rollout_ref.actor.optim.lr (0.01 against 0.5)" in result.stderr
    assert "Traceback" not in result.stderr


def test_checkpoints_hold_only_the_adapter(scenario):
    (shard,) = find_latest_checkpoint(scenario.run).list_shards("model")
    assert all("lora_" in name for name in torch.load(shard))


def test_adapter_and_merged_weights_reload_as_the_trained_model(scenario, tiny_qwen3, tmp_path):
    result = run_cli("export", scenario.run.root, "--out", tmp_path / "merged", "--merge")
    assert result.returncode == 0, result.stderr
    config = json.loads((scenario.run.adapter / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["base_model_name_or_path"]) == (16, 32, str(tiny_qwen3))

    base = AutoModelForCausalLM.from_pretrained(tiny_qwen3)
    tokens = torch.arange(40)[None]
    before = base(tokens).logits
    after = PeftModel.from_pretrained(base, scenario.run.adapter)(tokens).logits
    assert (after - before).abs().max() > 0.05
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(tokens).logits, after, atol=1e-4, rtol=0)
