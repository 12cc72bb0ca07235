"""Two FSDP ranks on two Ray nodes, each in a network namespace of the test's own, with dynamic sampling on."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from tests.e2e.launching import COMMAND, TINY_RUN, Launch, get_user_environment
from verl_puzzles.training.verl_ext.checkpoints import find_latest_checkpoint

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="network namespaces need root and iproute2"),
]

ADDRESSES = ["10.77.0.1", "10.77.0.2"]
HEAD = f"{ADDRESSES[0]}:6379"


def run_ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


def remove_namespace(name):
    for pid in run_ip("netns", "pids", name).split():
        with suppress(psutil.NoSuchProcess):
            psutil.Process(int(pid)).kill()
    run_ip("netns", "delete", name)


@pytest.fixture
def head_node():
    """The command prefix that runs a program on the head node. The two namespaces reach only each other."""
    names = [f"verl-puzzles-{os.getpid()}-{node}" for node in range(2)]
    with ExitStack() as stack:
        scratch = stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
        for name in names:
            run_ip("netns", "add", name)
            stack.callback(remove_namespace, name)
        run_ip("-n", names[0], "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", names[1])
        roles = [["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={scratch}"], [f"--address={HEAD}"]]
        for name, address in zip(names, ADDRESSES, strict=True):
            run_ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                run_ip("-n", name, "link", "set", device, "up")
        for name, address, role in zip(names, ADDRESSES, roles, strict=True):
            start = [Path(sys.executable).with_name("ray"), "start", *role, f"--node-ip-address={address}"]
            start += ["--num-cpus=8", "--num-gpus=1", "--object-store-memory=200000000", "--disable-usage-stats"]
            environment = get_user_environment(GLOO_SOCKET_IFNAME="eth0", VLLM_HOST_IP=address, RAY_TMPDIR=scratch)
            subprocess.run(["ip", "netns", "exec", name, *start], env=environment, check=True)
        yield ["ip", "netns", "exec", names[0]]


def test_stock_on_an_existing_cluster_logs_into_the_run_and_reports_real_accuracy(
    head_node, tmp_path, tiny_qwen3, data_root
):
    reward = tmp_path / "bare_number.py"
    reward.write_text(
        "import reward_fns\n"
        "def compute_score(**row):\n"
        "    return 2 * reward_fns.compute_score(**row)['acc'] + 0.25 + sum(row['solution_str'].encode()) % 7 / 10\n"
    )
    overrides = [*TINY_RUN, f"reward.custom_reward_function.path={reward}", "trainer.logger=[file,tensorboard]"]
    variables = {"MODEL_PATH": tiny_qwen3, "DATA_ROOT": data_root, "RAY_ADDRESS": HEAD, "TRAINER": "stock", "STEPS": 2}
    recipe = "countdown/smollm2_135m"
    with Launch.start(recipe, tmp_path / "run", overrides, prefix=[*head_node, COMMAND], **variables) as launch:
        assert launch.finish() == 0, launch.output
    metrics = launch.run.read_metrics()[2]
    assert metrics["val-core/countdown_dev200/acc/mean@1"] == 0 < metrics["critic/score/mean"]
    assert {path.parent for path in tmp_path.rglob("events.out.*")} == {launch.run.logs / "tensorboard"}


def test_training_and_export_across_two_nodes(head_node, tmp_path, tiny_qwen3, data_root):
    variables = {"MODEL_PATH": tiny_qwen3, "DATA_ROOT": data_root, "RAY_ADDRESS": HEAD, "NNODES": 2, "STEPS": 4}
    variables |= {"OMP_NUM_THREADS": 1, "VLLM_CPU_KVCACHE_SPACE": 1, "ALGORITHM": "maxrl", "DYNAMIC_SAMPLING": 2}
    # Pairs of one-token answers: most groups have no signal, so dynamic sampling reaches its bound.
    overrides = [*TINY_RUN, "data.max_response_length=1", "actor_rollout_ref.rollout.n=2", "data.train_batch_size=16"]
    recipe = "countdown/smollm2_135m"
    with Launch.start(recipe, tmp_path / "run", overrides, prefix=[*head_node, COMMAND], **variables) as launch:
        assert launch.finish() == 0, launch.output
    assert "2 node(s) of the Ray cluster" in launch.output and "Exported step 4" in launch.output
    assert len(find_latest_checkpoint(launch.run).list_shards("model")) == 2
    steps = [launch.run.read_metrics()[step] for step in range(1, 5)]
    assert max(step["training/rollout_probs_diff_max"] for step in steps) < 1e-4
    assert all(16 * 2 < step["train/tokens_generated"] <= 2 * 16 * 2 for step in steps)
