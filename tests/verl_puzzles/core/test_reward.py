import hashlib
import json

import pytest

import reward_fns
from data_builders.errors import UserError
from verl_puzzles.core.reward import complete_result, hash_reward, load_reward

TRUTH = json.dumps({"numbers": [2, 3, 4], "target": 10})
CORRECT, WRONG = "<answer>2 * 3 + 4</answer>", "<answer>2 + 3 + 4</answer>"


def call_reward(reward, response):
    return reward(data_source="countdown", solution_str=response, ground_truth=TRUTH, extra_info={"bonus": 2})


@pytest.mark.parametrize("path", ["pkg://reward_fns", reward_fns.__file__, f"file://{reward_fns.__file__}"])
def test_every_path_form_loads_the_built_in_reward(path):
    reward = load_reward(path, "compute_score", {"profile": "shaped"})
    assert call_reward(reward, WRONG) == reward_fns.compute_score("countdown", WRONG, TRUTH, profile="shaped")


@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_a_number_is_the_score_and_the_verifier_gives_acc(tmp_path, keyword):
    file = tmp_path / "reward.py"
    file.write_text(f"{keyword} shape(extra_info, scale, **_):\n    return -scale * extra_info['bonus']\n")
    reward = load_reward(str(file), "shape", {"scale": 0.06})
    assert call_reward(reward, CORRECT) == {"score": -0.12, "acc": 1.0}
    assert call_reward(reward, WRONG) == {"score": -0.12, "acc": 0.0}


def test_own_acc_is_kept_and_an_unknown_task_has_none():
    assert complete_result({"score": 3, "acc": True}, "countdown", WRONG, TRUTH) == {"score": 3.0, "acc": 1.0}
    assert complete_result(1.0, "poetry", "a rose", "a rose") == {"score": 1.0}


@pytest.mark.parametrize("result", [float("nan"), float("inf"), None, "1", {"acc": 1}, {"score": 1, "acc": None}])
def test_a_result_without_finite_numbers_raises(result):
    with pytest.raises(ValueError, match=r"score|acc"):
        complete_result(result, "countdown", CORRECT, TRUTH)


@pytest.mark.parametrize(("source", "cause"), [(None, "No such file"), ("def f(:", "SyntaxError"), ("", "no function")])
def test_a_load_failure_names_the_file_and_the_cause(tmp_path, source, cause):
    if source is not None:
        (tmp_path / "reward.py").write_text(source)
    with pytest.raises(UserError, match=rf"reward\.py.*{cause}"):
        load_reward(str(tmp_path / "reward.py"), "compute_score", {})


def test_the_hash_follows_the_file_content(tmp_path, monkeypatch):
    file = tmp_path / "hashed_reward.py"
    file.write_text("x = 1")
    monkeypatch.syspath_prepend(tmp_path)
    hashes = {hash_reward(path) for path in (str(file), f"file://{file}", "pkg://hashed_reward")}
    assert hashes == {hashlib.sha256(b"x = 1").hexdigest()}
    assert {hash_reward(path) for path in ("pkg://reward_fns", "pkg://absent.module", f"{file}.absent")} == {None}


def test_the_verifier_follows_the_think_tag_option(tmp_path):
    (tmp_path / "reward.py").write_text("def compute_score(**_):\n    return 1\n")
    reward = load_reward(str(tmp_path / "reward.py"), "compute_score", {"think_tag": "prompt"})
    assert [call_reward(reward, response)["acc"] for response in (CORRECT, f"</think>{CORRECT}")] == [0, 1]
