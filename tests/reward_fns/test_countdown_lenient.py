import ast
import random
import re
from fractions import Fraction

import pytest

from reward_fns import compute_score, is_correct_lenient
from tests.reward_fns.oracles import OPERATORS
from tests.reward_fns.samples import ASSERTING_CONTEXTS, HEDGING_CONTEXTS, create_countdown_truth

TRUTH = create_countdown_truth([9, 2, 5], 35)
SYMBOLS = {
    ast.Add: ["+", "\uff0b", " plus "],
    ast.Sub: ["-", "\u2212", " minus "],
    ast.Mult: ["*", "\u00d7", " x ", r"\times ", r"\cdot ", "\u00b7"],
    ast.Div: ["/", "\u00f7", r"\div ", " divided by "],
}
BRACKETS = ["(…)", "( … )", "[…]", r"\left(…\right)", r"\{…\}", "\uff08…\uff09"]
WRAPPERS = [
    *["<answer>…</answer>", "<answer>$…$</answer>", "<answer>\n```\n…\n```\n</answer>", r"<answer>\boxed{…}</answer>"],
    *[r"\boxed{…}", r"\[ \boxed{\displaystyle …} \]", "<ANSWER>The equation is: ….</ANSWER>"],
]


def is_accepted(response, truth=TRUTH):
    return is_correct_lenient("countdown", response, truth)


@pytest.mark.parametrize(
    "answer",
    [
        *["(9 - 2) * 5 = 35", "35 = (9 - 2) * 5", "(9 - 2) * 5 = 7 * 5 = 35", "(9 - 2) * 5, which equals 35."],
        *["5(9 - 2)", "(5)(9 - 2)", "-(2 - 9) * 5", "(2 - 9) * -5", "(\uff19 - 2) X 5", "**(9 - 2) * 5**"],
        *["9 - 2 = 7, 7 * 5 = 35", "Step 1: 9 - 2 = 7\nStep 2: 5 * 7 = 35", "(9 - 2) * 5\n= 7 * 5\n= 35"],
        *[r"(9 - 2) \times 5 = \boxed{35}", r"\boxed{{(9 - 2) * 5}}", r"\text{(9 - 2) * 5}", "(9-2)*5; 5*(9-2)"],
    ],
)
def test_other_notations_are_accepted_and_not_rewarded(answer):
    response = f"<answer>{answer}</answer>"
    assert is_accepted(response)
    assert compute_score("countdown", response, TRUTH)["score"] == 0


@pytest.mark.parametrize(
    "answer",
    [
        *["35", r"\boxed{35}", "7 * 5 = 35", "9 + 2 + 5 = 35", "(9 - 2) * 5 = 36", "(9 - 2) * 5 * 1", "9 - 2 = 7"],
        *["9 - 2 = 7 * 5 = 35", "9 + 2 = 7, 7 * 5 = 35", "9 - 2 = 7, 7 * 5 = 35, 35 + 0 = 35", "9 - 2, 7 * 5"],
        *["(9 - 2) * 5 or 9 + 2 + 5", "9 + 2 + 5, (9 - 2) * 5", "(9 - 2) * 5; 9 * 2 * 5", "(9 - 2) * 5?"],
        *["(9 - 2) * 5 != 35", "(9 - 2) * 5 \u2260 35", "(9 - 2) * 5 \u2248 35", "not (9 - 2) * 5", "(9 - 2) * 5!"],
        *["(9 - 2) ** 5", "(9 - 2) ** 5 **", "(9 - 2)^5", "(9 - \u00b2) * 5", "(9 - 2) * .5", "(9 - 2) * 5.5"],
        *["{9 - 2} * 5", "(9 - 2] * 5", "(9 \u00b1 2) * 5", "|2 - 9| * 5", "(9 - 2) * 5 = ", "~~(9 - 2) * 5~~"],
    ],
)
def test_wrong_and_hedged_answers_are_rejected(answer):
    assert not is_accepted(f"<answer>{answer}</answer>")


@pytest.mark.parametrize(
    ("answer", "numbers", "targets"),
    [
        ("8 / 2(1 + 3)", [8, 2, 1, 3], [16, 1]),
        (r"3\frac{8}{2}", [3, 8, 2], [12, 7]),
        (r"\boxed{8 + 3} * 4", [8, 3, 4], [20, 44]),
        ("1 2 + 3", [12, 3], [15]),
        (r"1\,2 + 3", [1, 2, 3], [5, 15]),
        ("-(3 + 4)", [3, 4], [-7]),
    ],
)
def test_ambiguous_or_illegal_notation_is_rejected(answer, numbers, targets):
    assert not any(
        is_accepted(f"<answer>{answer}</answer>", create_countdown_truth(numbers, target)) for target in targets
    )


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("<answer>…</answer> Verified: <answer>…</answer>", True),
        ("<answer>… = 35</answer> This works because 9 - 2 = 7 and 7 \u00d7 5 = 35.", True),
        ("<answer>… = 35</answer> It uses 9, 2 and 5 exactly once.", True),
        ("\\boxed{…} = 35", True),
        ("…", True),
        ("9 + 2 + 5 is too small.\n\n**Answer:** $… = \\boxed{35}$", True),
        ("Let me try … = 35", False),
        ("… <answer>35</answer>", False),
        ("<answer>…", False),
        ("<answer>9 + 2 + 5</answer> <answer>…</answer>", False),
        ("<answer>…</answer> <answer>9 + 2 + 5</answer>", False),
        ("<answer>9 + 2 + 5 <answer>…</answer></answer>", False),
        ("<answer>… = 35</answer> \\boxed{9 + 2 + 5}", False),
        ("<answer>… = 35</answer> The answer is 9 + 2 + 5.", False),
        ("<answer>… = 35</answer> The result is 9.", False),
        ("Answer: 9 + 2 + 5. Another answer: …", False),
        ("2 + \\boxed{…}", False),
        ("\\boxed{…} + 2", False),
        ("\\boxed{…} = 9", False),
    ],
)
def test_answer_position(pattern, expected):
    assert is_accepted(pattern.replace("…", "(9 - 2) * 5")) is expected


def generate_expression(rng, numbers):
    """Return a random expression in a random notation, its exact value, and its precedence."""
    if len(numbers) == 1:
        return str(numbers[0]), Fraction(numbers[0]), 3
    split_index = rng.randrange(1, len(numbers))
    left, left_value, left_precedence = generate_expression(rng, numbers[:split_index])
    right, right_value, right_precedence = generate_expression(rng, numbers[split_index:])
    operator = rng.choice(list(SYMBOLS) if right_value else [ast.Add, ast.Mult])
    precedence = 1 if operator in (ast.Add, ast.Sub) else 2
    if operator is ast.Div and rng.random() < 0.5:
        return rf"\frac{{{left}}}{{{right}}}", left_value / right_value, 3
    if left_precedence < precedence:
        left = rng.choice(BRACKETS).replace("…", left)
    if right_precedence <= precedence:
        right = rng.choice(BRACKETS).replace("…", right)
    if rng.random() < 0.1:
        right, right_value = f"-{right}", -right_value
    space = rng.choice(["", " "])
    text = f"{left}{space}{rng.choice(SYMBOLS[operator])}{space}{right}"
    return text, OPERATORS[operator](left_value, right_value), precedence


def test_generated_answers_are_accepted_only_when_correct_and_asserted(seed=0):
    rng = random.Random(seed)
    accepted_count = 0
    for _ in range(600):
        numbers = [rng.randint(1, 12) for _ in range(rng.randint(2, 5))]
        expression, value, _ = generate_expression(rng, numbers)
        target = abs(int(value))
        equation = rng.choice(["…", f"… = {target}", f"{target} = …"]).replace("…", expression)
        answer = rng.choice(WRAPPERS).replace("…", equation)
        response = rng.choice(ASSERTING_CONTEXTS).replace("…", answer)
        truth = create_countdown_truth(numbers, target)
        assert is_accepted(response, truth) is (value == target), response
        accepted_count += value == target
        for other_numbers, other_target in [(numbers, target + 1), ([*numbers, 1], target), (numbers[1:], target)]:
            assert not is_accepted(response, create_countdown_truth(other_numbers, other_target)), response
        # The strict rule does not read the text around one valid block, so this answer states its value.
        answer = rng.choice(WRAPPERS).replace("…", f"{expression} = {target}")
        for context in rng.sample(HEDGING_CONTEXTS, 4):
            assert not is_accepted(context.replace("…", answer), truth), context.replace("…", answer)
    assert accepted_count > 150


def evaluate_node(node):
    if isinstance(node, ast.Constant):
        return Fraction(node.value)
    if isinstance(node, ast.UnaryOp):
        return -evaluate_node(node.operand)
    if isinstance(node, ast.Call):
        raise SyntaxError
    return OPERATORS[type(node.op)](evaluate_node(node.left), evaluate_node(node.right))


def test_an_accepted_mutated_expression_has_the_target_value_in_python(seed=0):
    rng = random.Random(seed)
    accepted_count = 0
    for _ in range(1000):
        tokens = list(rng.choice(["(8-2)/3*4", "8/2-3+4", "8/(2-4)*(3)", "8*2/4-3"]))
        for _ in range(rng.randint(1, 3)):
            index = rng.randrange(len(tokens))
            tokens[index : index + rng.randint(0, 1)] = rng.choice(["-", "-", "-", *"+*/() .^!\u00b2", "", "**"])
        expression = "".join(tokens)
        for target in range(12):
            if is_accepted(f"<answer>{expression} = {target}</answer>", create_countdown_truth([8, 2, 3, 4], target)):
                accepted_count += 1
                source = re.sub(r"([0-9)]) *\(", r"\1*(", expression.strip(". ").removeprefix("**").strip(". "))
                assert evaluate_node(ast.parse(source, mode="eval").body) == target, expression
    assert accepted_count > 20
