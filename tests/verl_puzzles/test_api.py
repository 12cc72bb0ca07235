"""The Python API, through the examples in its doc page."""

import re
import subprocess
import sys

import pytest

import verl_puzzles
from tests.e2e.launching import ROOT, run_cli
from tests.released import unpack_release

*LIGHT_EXAMPLES, VLLM_EXAMPLE = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python-api.md").read_text(), re.DOTALL)


def test_the_examples_run_and_print_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert len(LIGHT_EXAMPLES) == 3
    exec("\n".join(LIGHT_EXAMPLES), {})
    assert capsys.readouterr() == ("", "")


@pytest.mark.launch
def test_the_vllm_example_runs(tmp_path):
    release = unpack_release(tmp_path / "release")
    constants = f"MODEL, RUN_DIR = {str(release / 'model')!r}, {str(release / 'run')!r}"
    program = "\n".join([constants, *LIGHT_EXAMPLES, VLLM_EXAMPLE])
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def test_importing_loads_no_library():
    program = "import sys, verl_puzzles; print(*{name.partition('.')[0] for name in sys.modules})"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "pyarrow", "typer", "torch", "reward_fns"} & set(modules)


@pytest.mark.parametrize(
    "call",
    [
        lambda directory: verl_puzzles.build_dataset("generate", directory, cuont=3),
        lambda directory: verl_puzzles.build_dataset("no-such-command", directory),
        lambda directory: verl_puzzles.solve_puzzle("countdown", numbers=[1, 2]),
        lambda directory: verl_puzzles.score_response("no_such_task", "", "1"),
        lambda directory: verl_puzzles.compare_evaluations(directory, directory),
    ],
)
def test_a_mistake_raises_user_error(call, tmp_path):
    with pytest.raises(verl_puzzles.UserError):
        call(tmp_path)


def test_the_command_line_gives_its_version_recipes_and_variables():
    assert run_cli("--version").stdout == f"verl-puzzles {verl_puzzles.__version__}\n"
    help_text = run_cli("train", "--help").stdout
    assert all(name in help_text for name in ("countdown/smollm2_135m", "prm/qwen3_5_4b", "  custom\n", "RUN_DIR"))
