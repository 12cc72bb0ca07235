"""One run gets each real fault in turn, beside a Ray cluster that must not be affected."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from tests.e2e.launching import TINY_RUN, Launch, get_user_environment, is_alive
from verl_puzzles.core.environment import LOOPBACK_ONLY
from verl_puzzles.training.verl_ext.checkpoints import find_latest_checkpoint

pytestmark = pytest.mark.full

OTHER_CLUSTER = """
import sys, ray
ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=10**8)
print("ready", flush=True)
for line in sys.stdin:
    print(ray.get(ray.remote(lambda: "alive").remote()), flush=True)
"""


@pytest.fixture(scope="module")
def other_cluster():
    environment = get_user_environment(**LOOPBACK_ONLY)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OTHER_CLUSTER], env=environment, **pipes) as process:
        assert "ready\n" in process.stdout
        yield process


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    """A small file system of the test's own, where it may mount one."""
    directory = tmp_path_factory.mktemp("faults") / "run"
    directory.mkdir()
    mounted = (
        os.geteuid() == 0
        and not subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "run", directory]).returncode
    )
    yield directory
    if mounted:
        subprocess.run(["umount", directory], check=True)


@pytest.fixture
def attempt(disk, tiny_qwen3, data_root, other_cluster):
    """Launches the run, and checks afterwards that no finished work was lost and the other_cluster still works."""

    @contextmanager
    def launched(steps=1000):
        variables = {"MODEL_PATH": tiny_qwen3, "DATA_ROOT": data_root, "FAIL_REWARD_IF_EXISTS": disk.parent / "fail"}
        overrides = [*TINY_RUN, "data.max_response_length=96", "trainer.save_freq=2"]
        with Launch.start("countdown/smollm2_135m", disk, overrides, STEPS=steps, **variables) as launch:
            before = find_latest_checkpoint(launch.run)
            start = before.step if before else 0
            launch.wait_until(lambda: f" {start + 2}/{steps}  accuracy" in launch.output)
            assert (f"Resuming from step {start} " if start else "Starting in") in launch.output
            yield launch
        assert "Traceback" not in launch.output
        assert find_latest_checkpoint(launch.run).step >= start + 2
        print(file=other_cluster.stdin, flush=True)
        assert "alive\n" in other_cluster.stdout

    return launched


def kill_while_busy(launch, title):
    (process_to_kill,) = [process for process in launch.list_processes() if title in " ".join(process.cmdline())]
    process_to_kill.cpu_percent()
    launch.wait_until(lambda: process_to_kill.cpu_percent(interval=0.05) > 80, poll_interval=0)
    process_to_kill.kill()


@pytest.mark.parametrize("title", ["VLLM::EngineCore", "ray::WorkerDict"], ids=["generation", "update"])
def test_a_worker_is_killed(attempt, title):
    with attempt() as launch:
        kill_while_busy(launch, title)
        assert launch.finish() == 1
        assert "Error" in launch.output and "The same command resumes" in launch.output


def test_everything_is_killed_during_a_checkpoint(attempt):
    with attempt() as launch:
        (trainer,) = [child for child in psutil.Process(launch.process.pid).children() if child.children()]
        unfinished = launch.run.checkpoints / f"global_step_{find_latest_checkpoint(launch.run).step + 4}"
        launch.list_processes()
        while not unfinished.exists():
            assert is_alive(trainer)
        launch.process.kill()
        trainer.kill()
        assert launch.finish() == -signal.SIGKILL
        assert not (unfinished / "data.pt").exists()


def test_the_disk_fills(attempt, disk):
    if not disk.is_mount():
        pytest.skip("needs the right to mount a tmpfs")
    with attempt() as launch:
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - 50_000))
        status = launch.finish()
        (disk / "filler").unlink()
        assert status != 0
        assert "No space left on device" in launch.output


def test_the_reward_raises(attempt, disk):
    with attempt() as launch:
        (disk.parent / "fail").touch()
        status = launch.finish()
        (disk.parent / "fail").unlink()
        assert status == 1
        assert "planted reward failure" in launch.output


def test_the_same_command_finishes_even_with_a_truncated_metrics_file(attempt, disk):
    with (disk / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 900, "data": {"cut')
    steps = 2 + max((int(path.name.rpartition("_")[2]) for path in disk.glob("checkpoints/global_*")), default=0)
    with attempt(steps) as launch:
        assert launch.finish() == 0, launch.output
    assert f"Exported step {steps}" in launch.output
    assert list(launch.run.read_metrics()) == list(range(steps + 1))
