"""TRAINER=stock is plain verl, which would drop a sample whose reward raises and continue."""

import pytest

from tests.e2e.launching import TINY_RUN, Launch

pytestmark = pytest.mark.full


def test_stock_trains_with_a_stop_string_and_a_dropped_sample_ends_it(tmp_path, tiny_qwen3, data_root):
    variables = {"MODEL_PATH": tiny_qwen3, "DATA_ROOT": data_root, "FAIL_REWARD_IF_EXISTS": tmp_path / "fail"}
    overrides = [*TINY_RUN, "data.max_response_length=64", "puzzles.stop=[a,b,c,d,e,f,g,h,i,j,k,l,m,n,o,p]"]
    with Launch.start("countdown/smollm2_135m", tmp_path / "run", overrides, TRAINER="stock", **variables) as launch:
        launch.wait_for_step(2)
        (tmp_path / "fail").touch()
        assert launch.finish() == 1
    assert "verl dropped the sample" in launch.output
    second = launch.run.read_metrics()[2]
    assert second["response_length/mean"] < 40
    assert second["training/rollout_probs_diff_max"] < 1e-4
