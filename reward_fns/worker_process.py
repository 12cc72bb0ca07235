"""A subprocess that runs a verifier under CPU time and memory limits. Requests and replies are JSON lines."""

import io
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

TIMEOUT_SECONDS = 5.0
MEMORY_LIMIT_BYTES = 2 << 30

# By directory, because verl can load this package by file path, under a module name that no other process knows.
_BOOTSTRAP = "import runpy, sys; sys.path.insert(0, sys.argv.pop()); runpy.run_module(sys.argv.pop(), None, '__main__')"


class WorkerProcess:
    """The client, usable from any thread. The process starts on first use and ends with `close` or with its parent.

    `module`, relative to this package, calls `serve_requests`. `extra` is the package extra with its dependencies.
    """

    def __init__(self, module: str, extra: str, timeout_seconds: float = TIMEOUT_SECONDS) -> None:
        self._module, self._extra, self._timeout_seconds = module, extra, timeout_seconds
        # By parent process id: a forked child must not use the lock or the pipes that it inherits.
        self._locks: dict[int, threading.RLock] = {}
        self._processes: dict[int, subprocess.Popen[str]] = {}

    def query(self, *arguments: Any) -> Any:
        """Return the handler's result for `arguments`, or None if it raised or exceeded a limit.

        Raises ImportError if the process cannot start.
        """
        with self._get_lock():
            process = self._processes.get(os.getpid())
            try:
                if process is None or process.poll() is not None:
                    process = self._start_process()
                assert process.stdin and process.stdout
                print(json.dumps(arguments), file=process.stdin, flush=True)
                reply = process.stdout.readline()
            except BaseException:
                self.close()  # or the next request would read this one's reply
                raise
            if not reply:
                self.close()
        return json.loads(reply or "null")

    def close(self) -> None:
        """Terminate the process. A later query starts a new one."""
        with self._get_lock():
            if process := self._processes.pop(os.getpid(), None):
                with suppress(BrokenPipeError), process:
                    process.kill()

    def _get_lock(self) -> "threading.RLock":
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _start_process(self) -> subprocess.Popen[str]:
        self.close()
        package = Path(__file__).resolve().parent
        arguments = [str(self._timeout_seconds), f"{package.name}.{self._module}", str(package.parent)]
        self._processes[os.getpid()] = process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each thread's buffer counts against the memory limit
        )
        assert process.stdout
        if process.stdout.readline().strip() != "true":
            raise ImportError(f"The verifier's worker did not start. Run `pip install 'verl-puzzles[{self._extra}]'`.")
        return process


def serve_requests(handler: Callable[..., Any]) -> None:
    """In the worker process, reply to each request with the result of `handler`, until standard input closes.

    A thread cannot be interrupted during one huge multiplication, so the kernel enforces the limits.
    """
    import resource  # not on every platform that imports this package

    timeout_seconds = float(sys.argv[1])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C, and its exit closes stdin
    print("true", flush=True)
    with suppress(ValueError):  # a lower hard limit is in force, or the platform has none
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    for line in sys.stdin:
        # SIGPROF has no handler, so it ends this process. It counts CPU time: machine load must not change a grade.
        signal.setitimer(signal.ITIMER_PROF, timeout_seconds)
        result = None
        with suppress(Exception), redirect_stdout(io.StringIO()):  # verifiers raise many types on degenerate answers
            result = handler(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), flush=True)
