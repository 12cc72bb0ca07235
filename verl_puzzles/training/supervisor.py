"""Running the trainer as a child process: its output goes to a log, and none of its processes outlives it.

Run as a program, this module is the reaper. It kills a session's processes when its standard input closes, which
happens even if the launcher gets SIGKILL. Ray's workers would otherwise hold their memory for another minute.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from verl_puzzles.training.verl_ext import METRICS_FILE_VARIABLE, SILENT_FAILURES

ERROR_LINE = re.compile(r"(?:^|[\s.])(\w*(?:Error|Exception): \S.*)")
TERMINAL_CODES = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class RunFailedError(Exception):
    """Training ended without its result. The message gives the cause."""


class FileTailer:
    """Reads the complete lines that another process has appended to a file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0

    def read_new_lines(self) -> list[str]:
        if not self.path.exists():
            return []
        with self.path.open("rb") as file:
            file.seek(self._offset)
            content, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(content + newline)
        return content.decode(errors="replace").split("\n") if newline else []


def supervise_trainer(
    command: Sequence[str], environment: Mapping[str, str], log_file: Path, on_metrics: Callable[[str], None]
) -> None:
    """Run `command` with `environment` and its output in `log_file`, calling `on_metrics` for each metrics line.

    Raises RunFailedError if it exits with an error, or logs one that verl ignores.
    """
    metrics, log = FileTailer(log_file.with_suffix(".jsonl")), FileTailer(log_file)
    errors: list[str] = []
    with log_file.open("wb") as output:
        trainer = subprocess.Popen(
            command,
            env={**os.environ, **environment, METRICS_FILE_VARIABLE: str(metrics.path), "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # the session id identifies every descendant
        )
    reaper_command = [sys.executable, "-P", "-m", __name__, str(trainer.pid)]
    reaper = subprocess.Popen(reaper_command, stdin=subprocess.PIPE, start_new_session=True)
    try:
        while trainer.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                trainer.wait(timeout=0.5)
            for line in metrics.read_new_lines():
                on_metrics(line)
            lines = [TERMINAL_CODES.sub("", line) for line in log.read_new_lines()]
            errors += [match[1][:600] for match in map(ERROR_LINE.search, lines) if match]
            for marker, meaning in SILENT_FAILURES.items():
                if any(marker in line for line in lines):
                    raise _describe_failure(meaning, errors, log_file)
        if status := trainer.returncode:
            cause = f"exit status {status}" if status > 0 else f"signal {-status}"
            raise _describe_failure(f"The trainer ended with {cause}.", errors, log_file)
    finally:
        reaper.communicate()
        trainer.wait()


def _describe_failure(summary: str, errors: list[str], log_file: Path) -> RunFailedError:
    causes = dict.fromkeys(errors[:1] + errors[-1:])  # the first is often the root cause, the last what ended the run
    if shutil.disk_usage(log_file.parent).free < 2**20:  # torch's own message is obscure, and the log may be truncated
        summary += " No space left on device: free some, or move the run directory."
    return RunFailedError("\n  ".join([summary, *causes, f"Full log: {log_file}"]))


def _kill_session(session_id: int) -> None:
    while processes := [process for process in psutil.process_iter() if _is_running_in(process, session_id)]:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _is_running_in(process: psutil.Process, session_id: int) -> bool:
    try:
        return os.getsid(process.pid) == session_id and process.status() != psutil.STATUS_ZOMBIE
    except (OSError, psutil.Error):
        return False


if __name__ == "__main__":
    sys.stdin.read()
    _kill_session(int(sys.argv[1]))
