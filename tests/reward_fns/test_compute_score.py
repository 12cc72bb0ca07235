import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import reward_fns
from reward_fns import TASK_NAMES, compute_score, get_task_name, is_correct_lenient
from tests.reward_fns.samples import create_countdown_truth, create_knights_knaves_truth

PACKAGE_DIRECTORY = Path(reward_fns.__file__).parent
COUNTDOWN = ("countdown_dev", "<answer>8 - 3</answer>", create_countdown_truth([8, 3], 5))
KNIGHTS_KNAVES = (
    "knights_and_knaves_eval_n02",
    r"\boxed{Ava is a knight, and Mia is a knave}",
    create_knights_knaves_truth(["Ava", "Mia"], ["knight", "knave"]),
)
parametrize_tasks = pytest.mark.parametrize("row", [COUNTDOWN, KNIGHTS_KNAVES], ids=TASK_NAMES[:2])


def test_tasks_are_found_by_prefix():
    assert (get_task_name(np.str_(COUNTDOWN[0])), get_task_name(KNIGHTS_KNAVES[0])) == TASK_NAMES[:2]


@pytest.mark.parametrize("data_source", ["kk_logic", "my_countdown", "", None])
def test_an_unknown_source_raises(data_source):
    with pytest.raises(ValueError, match=r"Unknown data_source.*'countdown' or 'knights_and_knaves'"):
        compute_score(data_source, *COUNTDOWN[1:])


@parametrize_tasks
def test_every_outcome_has_the_same_flat_keys(row):
    data_source, correct_response, truth = row
    types = dict.fromkeys(["score", "acc", "acc_reference", "format_ok", "parsed", "right_inputs"], float)
    types |= dict.fromkeys(["reason", "pred", "value"], str)
    for response in [
        correct_response[:index] + correct_response[index + 1 :] for index in range(len(correct_response) + 1)
    ]:
        result = compute_score(np.str_(data_source), np.str_(response), np.str_(truth), {"num_turns": 2})
        assert {key: type(value) for key, value in result.items()} == types
        assert (result["reason"] == "correct") == (result["acc"] == 1)
        result.clear()  # mutating a result must not affect the next one


@parametrize_tasks
def test_options_of_every_task_are_checked_on_every_row(row):
    assert compute_score(*row, profile="binary", rule="reference")["score"] == 1
    with pytest.raises(ValueError, match="option 'profil': the options are profile, rule"):
        compute_score(*row, profil="shaped")
    with pytest.raises(ValueError, match="profile 'shapd': choose one of binary, shaped"):
        compute_score(*row, profile="shapd")
    with pytest.raises(ValueError, match=r"rule \['x'\]: choose one of semantic, reference"):
        compute_score(*row, rule=["x"])


@parametrize_tasks
def test_a_response_that_is_not_a_string_raises(row):
    with pytest.raises(ValueError, match="solution_str must be"):
        compute_score(row[0], None, row[2])


@parametrize_tasks
@pytest.mark.parametrize(
    "unit",
    [
        *["<", "<answer>", "(", "9", " ", "{", "}", "{}", "\\", "\\boxed", "\\boxed {", "\\text{", "\\begin{a}{l", "~"],
        *["Ava ", "Ava and ", "Ava is a knight and ", "1. Ava and Mia are knights ", "knights Ava Mia and ", "answer "],
        *[
            "<think>",
            "</think>",
            "\\boxed{}",
            "\\boxed{Ava knight}",
            "<answer>8</answer>",
            "\\frac{",
            "**",
            "=",
            "\n",
        ],
        *[
            "only Ava is a knight ",
            "knights none ",
            "Answer: ",
            "so ",
            ". ",
            "8-3=5,",
            "-",
            "everyone ",
            "a ",
            "and 1 ",
        ],
    ],
)
@pytest.mark.parametrize("length", [10_000, pytest.param(100_000, marks=pytest.mark.full)])
def test_a_degenerate_response_scores_zero(row, unit, length):
    # Recursion would crash at either length, and quadratic work would hang at the larger one.
    text = unit * (length // len(unit))
    for response in (text, f"<answer>{text}</answer>", f"\\boxed{{{text}?}}", f"\\boxed{text}"):
        assert compute_score(row[0], response, row[2])["score"] == 0
    lenient_answer = "<answer>8 - 3 = 5</answer>" if row is COUNTDOWN else "<answer>Ava knight, Mia knave</answer>"
    for response in (f"{text}?", f"<answer>{text}?</answer>", f"{text}{lenient_answer}{text} no"):
        assert not is_correct_lenient(row[0], response, row[2])


def test_threads_get_the_same_results():
    rows = [
        (
            data_source,
            correct_response.replace("8", str(index % 10)).replace("knave", ["knave", "knight"][index % 2]),
            truth + " " * index,
        )
        for index in range(1500)
        for data_source, correct_response, truth in (COUNTDOWN, KNIGHTS_KNAVES)
    ]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(compute_score, *zip(*rows, strict=True))) == [compute_score(*row) for row in rows]


def test_only_the_standard_library_is_needed():
    code = f"import reward_fns; print(reward_fns.compute_score(*{COUNTDOWN!r})['reason'])"
    command = [sys.executable, "-S", "-c", code]  # -S: no site-packages
    assert subprocess.check_output(command, cwd=PACKAGE_DIRECTORY.parent, text=True) == "correct\n"


def load_with_verl(path, **options):
    pytest.importorskip("verl")
    from omegaconf import OmegaConf
    from verl.trainer.ppo.reward import get_custom_reward_fn

    function = {"path": path, "name": "compute_score", "reward_kwargs": options}
    return get_custom_reward_fn(OmegaConf.create({"reward": {"custom_reward_function": function}}))


@pytest.mark.parametrize(
    "path", ["pkg://reward_fns", f"{PACKAGE_DIRECTORY}/__init__.py", f"file://{PACKAGE_DIRECTORY}/__init__.py"]
)
def test_verl_loads_compute_score(path):
    reward = load_with_verl(path, profile="shaped")
    assert [reward(*row)["score"] for row in (COUNTDOWN, KNIGHTS_KNAVES)] == [2.85, 1]


def test_a_copy_named_by_path_is_used_instead_of_the_installed_package(tmp_path):
    copy = shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "my rewards", ignore=shutil.ignore_patterns("__pycache__"))
    verifier = copy / "countdown.py"
    verifier.write_text(verifier.read_text().replace("2.85", "9.0"))
    assert load_with_verl(str(copy / "__init__.py"), profile="shaped")(*COUNTDOWN)["score"] == 9
