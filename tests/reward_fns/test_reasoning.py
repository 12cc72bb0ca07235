import itertools

import pytest

from reward_fns import compute_score, get_task_spec, is_correct_lenient
from reward_fns.reasoning import ends_in_open_think, strip_reasoning
from tests.reward_fns.samples import create_countdown_truth, create_knights_knaves_truth

COUNTDOWN = ("countdown", "<answer>9 - 2</answer>", create_countdown_truth([9, 2], 7))
KNIGHTS_KNAVES = (
    "knights_and_knaves",
    r"\boxed{Ava is a knight, and Mia is a knave}",
    create_knights_knaves_truth(["Ava", "Mia"], ["knight", "knave"]),
)
parametrize_tasks = pytest.mark.parametrize("row", [COUNTDOWN, KNIGHTS_KNAVES], ids=["countdown", "knights_knaves"])


@pytest.mark.parametrize("opened_by_prompt", [False, True])
def test_strip_reasoning_matches_a_state_machine(opened_by_prompt):
    for tokens in itertools.product(["<think>", "</think>", "<Think>", "</THINK>", "<", "a"], repeat=4):
        expected = None if opened_by_prompt else ""
        for token in tokens:
            if token.lower() == "<think>":
                expected = None
            elif token.lower() == "</think>":
                expected = ""
            elif expected is not None:
                expected += token
        assert strip_reasoning("".join(tokens), opened_by_prompt=opened_by_prompt) == expected, tokens


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("<|im_start|>assistant\n<think>\n", True),
        ("Use <think> </think> tags.\nAssistant: <think>", True),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", False),
        ("Reason after a <think> tag.\nAssistant:", False),
    ],
)
def test_ends_in_open_think(prompt, expected):
    assert ends_in_open_think(prompt) is expected


@parametrize_tasks
@pytest.mark.parametrize(
    ("pattern", "think_tag", "reason"),
    [
        ("<think>Use <answer> or \\boxed{</think>…", "response", "correct"),
        ("<think>…</think>…", "response", "correct"),
        ("<think>…</think>There is no solution.", "response", "no_answer"),
        ("…</think>", "response", "no_answer"),
        ("<think>… wait", "response", "unclosed_think"),
        ("<think></think>…<think>wait", "response", "unclosed_think"),
        ("… wait", "prompt", "unclosed_think"),
        ("wait</think>…", "prompt", "correct"),
    ],
)
def test_only_the_final_text_is_scored(row, pattern, think_tag, reason):
    data_source, answer, truth = row
    arguments = (data_source, pattern.replace("…", answer), truth)
    result = compute_score(*arguments, think_tag=think_tag)
    assert (result["reason"], result["acc"]) == (reason, reason == "correct")
    assert is_correct_lenient(*arguments, think_tag=think_tag) is (reason == "correct")


@pytest.mark.parametrize("profile", get_task_spec("countdown").options["profile"])
def test_no_profile_rewards_an_answer_inside_reasoning(profile):
    data_source, answer, truth = COUNTDOWN
    for response in (f"<think>{answer}", f"<think>{answer}</think>", "<think>9</think>"):
        result = compute_score(data_source, response, truth, profile=profile)
        assert [result[key] for key in ("score", "format_ok", "parsed", "right_inputs")] == [0, 0, 0, 0]
    response = f"<think><answer>9</answer></think>{answer}"
    expected_score = compute_score(data_source, answer, truth, profile=profile)["score"]
    assert compute_score(data_source, response, truth, profile=profile)["score"] == expected_score


@parametrize_tasks
@pytest.mark.parametrize("pattern", ["<think>…", "<think>…</think>No.", "<think>Hmm.</think>…"])
def test_acc_reference_reads_the_entire_response(row, pattern):
    data_source, answer, truth = row
    assert compute_score(data_source, pattern.replace("…", answer), truth)["acc_reference"] == 1


def test_countdown_acc_reference_counts_tags_inside_reasoning():
    data_source, answer, truth = COUNTDOWN
    result = compute_score(data_source, f"<think>Use <answer> tags.</think>{answer}", truth)
    assert (result["acc"], result["acc_reference"]) == (1, 0)
