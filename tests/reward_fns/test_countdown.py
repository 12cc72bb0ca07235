import random
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reward_fns import compute_score
from reward_fns.arithmetic import ExpressionError, evaluate_postfix, parse_expression
from tests.reward_fns.oracles import score_countdown_oracle
from tests.reward_fns.samples import create_countdown_truth, generate_expression_text

TRUTH = create_countdown_truth([8, 3, 4], 20)
CORRECT = "<answer>(8 - 3) * 4</answer>"


def score_answer(expression, truth=TRUTH, **options):
    return compute_score("countdown", f"<answer>{expression}</answer>", truth, **options)


def assert_agrees_with_oracle(response, truth):
    result = compute_score("countdown", response, truth)
    expected = score_countdown_oracle(response, truth)
    assert {key: result[key] for key in expected} == expected, response
    return result


@pytest.mark.parametrize(
    ("profile", "rewards"),
    [
        ("binary", [0, 0, 0, 0, 1]),
        ("shaped", [0, 0.10, 0.35, 0.85, 2.85]),
        ("no_format", [0, 0, 0.25, 0.75, 2.75]),
        ("correct_only", [0, 0, 0, 0, 2]),
    ],
)
def test_profiles_shape_the_score_and_never_the_accuracy(profile, rewards):
    results = [score_answer(text, profile=profile) for text in ["", "twenty", "20", "8 + 3 + 4", "(8 - 3) * 4"]]
    assert [result["score"] for result in results] == rewards
    assert [result["acc"] for result in results] == [result["acc_reference"] for result in results] == [0, 0, 0, 0, 1]


def test_the_default_profile_is_binary():
    assert [score_answer(text)["score"] for text in ["8 + 3 + 4", "(8 - 3) * 4"]] == [0, 1]


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (f"<think>3 < 4 > 2</think>{CORRECT} Done.", "correct"),
        ("<ANSWER>\n\u00a0(8 -\t3)\r\n* 4\u2003</Answer>", "correct"),
        ("\u0130" * 9 + CORRECT, "correct"),  # lower-casing this letter would shift every index
        (f"\ud800\x00{CORRECT}", "correct"),
        ("", "no_answer"),
        ("(8 - 3) * 4", "no_answer"),
        ("<an\u017fwer>(8 - 3) * 4</an\u017fwer>", "no_answer"),
        ("<answer>(8 - 3) * 4", "bad_tags"),
        ("</answer>(8 - 3) * 4<answer>", "bad_tags"),
        ("<answer>(8 - 3) * 4<answer>", "bad_tags"),
        ("</answer>(8 - 3) * 4</answer>", "bad_tags"),
        (CORRECT * 2, "bad_tags"),
        (f"{CORRECT}<ANSWER>", "bad_tags"),
        (f"{CORRECT}</answer>", "bad_tags"),
        (f"<answer>{CORRECT}</answer>", "bad_tags"),
        ("<answer> \n</answer>", "empty_answer"),
    ],
)
def test_answer_block(response, reason):
    assert compute_score("countdown", response, TRUTH)["reason"] == reason


def test_a_stray_tag_is_detected_at_any_distance_from_an_earlier_bracket():
    for gap in range(1100):
        assert compute_score("countdown", f"{CORRECT}<{' ' * gap}</answer>", TRUTH)["reason"] == "bad_tags"
        assert compute_score("countdown", f"<{' ' * gap}{CORRECT}", TRUTH)["reason"] == "correct"


@pytest.mark.parametrize(
    ("reason", "expressions"),
    [
        ("bad_syntax", ["-(3 - 8) * 4", "+8 + 3", "8 * -3", "8 ** 3", "8 // 3", "4(8 - 3)", "(8)(3)", "2 0", "8 +"]),
        ("bad_syntax", ["(08 - 3) * 4", "00", "()", "(8 - 3 * 4", "8 - 3) * 4", "8) - (3", ")", "(8 +) 3"]),
        ("bad_character", ["(8 - 3) * 4 = 20", "8.0", "2e1", "0x14", "2_0", "8 % 3", "8 # 3", "exit()", "8 -\u00a03"]),
        ("bad_character", ["(\uff18 - 3) * 4", "(8 - \u0663) * 4", "8\u00b2", "(8 \u2212 3) \u00d7 4", "8\x00"]),
        ("division_by_zero", ["8 / 0", "8 / (3 - 3)", "8 / (3 / (4 - 4))", "0 * (1 / 0)"]),
        ("too_long", ["9" * 201, "9" * 5000, "(" * 100 + "8" + ")" * 100, "(8 - 3) *" + " " * 191 + "4"]),
        ("wrong_numbers", ["20", "(8 - 3) * 4 * 1", "8 + 8 + 4", "8 + 4 + 4 + 4", "83 - 4", "9" * 200, "0"]),
        ("wrong_numbers", ["(" * 99 + "8" + ")" * 99]),
        ("wrong_value", ["8 - 3 * 4", "(3 - 8) * 4", "8 / 3 / 4"]),
        ("correct", ["4*(8-3)", "((((8)) - (3)) * 4)", "(8 - 3) *" + " " * 190 + "4", " " * 500 + "4*(8-3)"]),
    ],
)
def test_expressions(reason, expressions):
    assert {text: score_answer(text)["reason"] for text in expressions} == dict.fromkeys(expressions, reason)


def test_arithmetic_is_exact():
    assert score_answer("8 / (3 - 8 / 3)", create_countdown_truth([3, 3, 8, 8], 24))["acc"] == 1
    large_number = 10**30
    assert (
        score_answer(
            f"{large_number + 1} / {large_number}", create_countdown_truth([large_number, large_number + 1], 1)
        )["reason"]
        == "wrong_value"
    )
    assert score_answer("20 / 3", create_countdown_truth([20, 3], 20))["reason"] == "wrong_value"


def test_numbers_are_a_multiset():
    assert score_answer("5 * 2 + 2", create_countdown_truth([5, 5, 2], 12))["reason"] == "wrong_numbers"


def test_pred_and_value():
    result = score_answer(" 4 / (2 -\n8) ")
    assert (result["pred"], result["value"]) == ("4/(2-8)", "-2/3")
    assert (score_answer("8 +")["pred"], score_answer("8 +")["value"]) == ("", "")


def test_the_public_parser():
    assert parse_expression("8 - 3 - 4 * (1000 + 1)") == [8, 3, "-", 4, 1000, 1, "+", "*", "-"]
    assert evaluate_postfix([8, 6, "/"]) == (4, 3, [8, 6])
    with pytest.raises(ExpressionError, match="bad_syntax"):
        parse_expression("")


def test_random_answers_agree_with_the_oracle():
    rng = random.Random(0)
    fragments = [*"()+-*/ 0123456789.\n", "", "", "<answer>", "</ANSWER>", "\u0663"]
    reasons = set()
    for _ in range(6000):
        numbers = [rng.randint(0, rng.choice([4, 50, 10**30])) for _ in range(rng.randint(1, 7))]
        response = f"so <answer>{generate_expression_text(rng, numbers)}</answer>"
        value = Fraction(score_countdown_oracle(response, TRUTH)["value"] or 0)
        for _ in range(rng.choice([0, 0, 1, 2])):
            index = rng.randrange(len(response))
            response = response[:index] + rng.choice(fragments) + response[index + rng.randint(0, 1) :]
        rng.shuffle(numbers)
        if "00" not in response:  # Python reads "00" as a number; the verifier rejects every leading zero
            reasons.add(assert_agrees_with_oracle(response, create_countdown_truth(numbers, int(value)))["reason"])
    assert reasons >= {"correct", "wrong_value", "wrong_numbers", "division_by_zero", "bad_syntax", "bad_tags"}


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.lists(st.sampled_from(["<answer>", "</answer>", *"834()+-*/< "]) | st.text(max_size=2), max_size=12))
def test_any_text_agrees_with_the_oracle(fragments):
    text = "".join(fragments)
    assert_agrees_with_oracle(text, TRUTH)
    assert_agrees_with_oracle(f"<answer>{text}</answer>", TRUTH)


@pytest.mark.parametrize(
    "truth",
    [
        {"numbers": [8, 3, 4], "target": 20},
        {"numbers": (8, 3, 4), "target": 20, "answer": None},
        {"numbers": np.array([8, 3, 4]), "target": np.int64(20)},
        {"numbers": [np.uint8(8), np.int32(3), 4], "target": np.array(20)},
        {"numbers": np.array([8.0, 3.0, 4.0]), "target": 20.0},
        np.str_(TRUTH),
    ],
)
def test_ground_truth_forms(truth):
    before = repr(truth)
    assert score_answer("(8 - 3) * 4", truth)["acc"] == 1
    assert repr(truth) == before


@pytest.mark.parametrize(
    ("truth", "cause"),
    [
        ("(8 - 3) * 4", "expected JSON"),
        (TRUTH[:-1], "expected JSON"),
        (TRUTH * 2, "expected JSON"),
        pytest.param("[" * 100_000, "expected JSON", id="deep"),
        ("20", "expected an object"),
        (None, "expected an object"),
        ({"nums": [8], "target": 8}, "key 'numbers'"),
        ({"numbers": [8]}, "key 'target'"),
        *[({"numbers": value, "target": 8}, "non-empty list") for value in ([], "834", None, 8, np.int64(8))],
        *[({"numbers": [3, value], "target": 8}, "integers") for value in ("8", 8.5, True, np.True_, None, [8])],
        *[({"numbers": [8], "target": value}, "integers") for value in ("8", True, None, np.nan, np.inf)],
        ({"numbers": [8, -3], "target": 5}, "negative"),
    ],
)
def test_an_invalid_ground_truth_raises_even_without_an_answer(truth, cause):
    with pytest.raises(ValueError, match=f"Invalid ground_truth.*{cause}"):
        compute_score("countdown", "", truth)
