import gc
import os

import pytest

from verl_puzzles.core.environment import NO_USAGE_STATISTICS

gc.set_threshold(200_000)  # with torch and vLLM imported, each full collection takes half a second
os.environ.update(NO_USAGE_STATISTICS)
# Tests that import verl in this process need the platform that a launch would choose.
os.environ.update(VERL_PLATFORM="cpu", VERL_USE_EXTERNAL_MODULES="verl_puzzles.training.verl_ext.cpu_platform")


@pytest.fixture(scope="session")
def tiny_qwen3(tmp_path_factory):
    from tests.tiny_models import make_tiny_qwen3

    return make_tiny_qwen3(tmp_path_factory.mktemp("tiny qwen3"))


@pytest.fixture(scope="session")
def tiny_qwen3_5(tmp_path_factory):
    from tests.tiny_models import make_tiny_qwen3_5

    return make_tiny_qwen3_5(tmp_path_factory.mktemp("tiny_qwen3_5"))


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    """Where the recipes build their data, once for the suite."""
    return tmp_path_factory.mktemp("data, with spaces")
