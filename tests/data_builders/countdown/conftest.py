import sys

import pytest

from verl_puzzles.cli import main


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Run `verl-puzzles ...` in this process, giving its exit status, stdout and stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["verl-puzzles", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run
