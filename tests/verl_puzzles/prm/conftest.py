from contextlib import closing

import pytest
from typer.testing import CliRunner

from reward_fns.maths import MathsChecker
from verl_puzzles.cli import app


@pytest.fixture(scope="session")
def tokenizer():
    from tests.tiny_models import byte_tokenizer

    return byte_tokenizer()


@pytest.fixture
def run_prm():
    """Runs `verl-puzzles prm ...` in this process. A UserError reaches the test."""

    def run(*arguments):
        result = CliRunner().invoke(app, ["prm", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return run


@pytest.fixture(scope="session")
def checker():
    with closing(MathsChecker()) as checker:
        yield checker
