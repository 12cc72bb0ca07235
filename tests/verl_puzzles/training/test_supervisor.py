import json
import subprocess
import sys

import psutil
import pytest

from tests.e2e.launching import is_alive
from verl_puzzles.core.run_directory import RunDirectory
from verl_puzzles.training.progress import RLProgress, truncate_metrics
from verl_puzzles.training.supervisor import RunFailedError, supervise_trainer


def supervise_code(code, tmp_path):
    supervise_trainer([sys.executable, "-c", code], {}, tmp_path / "train.log", print)


def test_a_failure_shows_its_first_and_last_error(tmp_path):
    with pytest.raises(RunFailedError, match=r"(?s)exit status 1.*OutOfMemoryError: full.*RuntimeError: engine died"):
        supervise_code("print('(pid=1) torch.OutOfMemoryError: full'); raise RuntimeError('engine died')", tmp_path)


def test_descendants_are_killed_and_unrelated_processes_are_not(tmp_path):
    with subprocess.Popen(["sleep", "60"]) as unrelated:
        supervise_code("import subprocess; print(subprocess.Popen(['sleep', '60'], process_group=0).pid)", tmp_path)
        assert unrelated.poll() is None
        unrelated.kill()
    orphan = int((tmp_path / "train.log").read_text())
    assert not (psutil.pid_exists(orphan) and is_alive(psutil.Process(orphan)))


@pytest.mark.parametrize(("drift", "warnings"), [(0.004, 0), (0.05, 1), (None, 1)])
def test_drift_only_warns_and_only_once(tmp_path, capsys, drift, warnings):
    progress = RLProgress(RunDirectory(tmp_path), 2, [])
    for step in (1, 2):
        progress.record_line(
            json.dumps({"step": step, "data": {"timing_s/step": 1, "training/rollout_probs_diff_mean": drift}})
        )
    assert capsys.readouterr().out.count("warning:") == warnings


def test_five_consecutive_skipped_updates_end_the_run(tmp_path):
    progress = RLProgress(RunDirectory(tmp_path), 20, [])
    lines = [
        json.dumps({"step": step, "data": {"timing_s/step": 1, "actor/grad_norm": norm}})
        for step, norm in enumerate([None] * 4 + [0.5] + [None] * 5, start=1)
    ]
    for line in lines[:-1]:
        progress.record_line(line)
    with pytest.raises(RunFailedError, match="5 consecutive steps"):
        progress.record_line(lines[-1])


def test_truncation_drops_later_steps_and_a_half_written_line(tmp_path):
    run = RunDirectory(tmp_path)
    run.metrics_file.write_text(
        "".join(f'{{"step": {n}, "data": {{"x": {n}}}}}\n' for n in range(4)) + '{"step": 4, "da'
    )
    truncate_metrics(run, 2)
    assert run.read_metrics() == {0: {"x": 0}, 1: {"x": 1}, 2: {"x": 2}}
    assert run.metrics_file.read_text().endswith("}\n")


def test_no_process_outlives_a_launcher_that_is_sent_sigkill(tmp_path):
    trainer = ["bash", "-c", 'sleep 600 & echo $! >>"$VERL_FILE_LOGGER_PATH"; wait']
    launcher = f"""
from pathlib import Path
from verl_puzzles.training.supervisor import supervise_trainer
supervise_trainer({trainer!r}, {{}}, Path("log"), lambda line: print(line, flush=True))
"""
    with subprocess.Popen([sys.executable, "-c", launcher], cwd=tmp_path, stdout=subprocess.PIPE) as process:
        worker = psutil.Process(int(process.stdout.readline()))
        process.kill()
    _, left = psutil.wait_procs([worker], timeout=5)
    assert not [process for process in left if process.status() != psutil.STATUS_ZOMBIE]
