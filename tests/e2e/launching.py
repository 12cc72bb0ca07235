"""Running recipes as a user would, and watching the processes they start."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from verl_puzzles.core.run_directory import RunDirectory

ROOT = Path(__file__).parents[2]
COMMAND = str(Path(sys.executable).with_name("verl-puzzles"))
TIMEOUT = 900
TINY_RUN = [
    f"reward.custom_reward_function.path={Path(__file__).with_name('letters_reward.py')}",
    "data.max_prompt_length=512",
    "data.max_response_length=8",
    "data.train_batch_size=4",
    "data.val_max_samples=8",
    "actor_rollout_ref.actor.optim.lr=1e-2",
    "puzzles.host_memory_gb=7",
]


def get_user_environment(**variables):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("VERL_", "VLLM_"))}
    return clean | {name: str(value) for name, value in variables.items()}


def run_cli(*arguments, **variables):
    environment = get_user_environment(**variables)
    return subprocess.run([COMMAND, *map(str, arguments)], env=environment, capture_output=True, text=True)


@dataclass
class Launch:
    process: subprocess.Popen
    run: RunDirectory
    output_file: Path
    seen: set = field(default_factory=set)

    @classmethod
    def start(cls, recipe, run_dir, overrides, prefix=(COMMAND,), **variables):
        output_file = run_dir.with_name(f"output-{time.monotonic_ns()}.txt")
        with output_file.open("wb") as output:
            process = subprocess.Popen(
                [*prefix, "train", recipe, *overrides],
                env=get_user_environment(RUN_DIR=run_dir, HARDWARE="cpu", **variables),
                cwd=run_dir.parent,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        return cls(process, RunDirectory(run_dir), output_file)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.terminate()
        self.process.wait()

    @property
    def output(self):
        return self.output_file.read_text()

    def list_processes(self):
        with suppress(psutil.NoSuchProcess):
            self.seen |= set(psutil.Process(self.process.pid).children(recursive=True))
        return [process for process in self.seen if is_alive(process)]

    def wait_until(self, condition, poll_interval=0.1):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            assert self.process.poll() is None or condition(), self.output
            assert time.monotonic() < deadline, self.output
            self.list_processes()
            time.sleep(poll_interval)

    def wait_for_step(self, step):
        self.wait_until(lambda: step in self.run.read_metrics())

    def finish(self):
        """The exit status, once nothing that the launch started is left."""
        self.wait_until(lambda: self.process.poll() is not None, poll_interval=0.5)
        _, left = psutil.wait_procs(self.list_processes(), timeout=10)
        assert not [process.cmdline() for process in left if is_alive(process)]
        return self.process.returncode

    def list_sockets(self, kind):
        found = []
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                found += [(process.name(), connection) for connection in process.net_connections(kind)]
        return found


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
