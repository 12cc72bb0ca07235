"""Conventional implementations of the verifiers, independent of reward_fns. They are also the benchmark's baselines."""

import ast
import json
import operator
import re
from fractions import Fraction

TAG = re.compile(r"</?answer>", re.IGNORECASE | re.ASCII)
ALLOWED = re.compile(r"[0-9+\-*/()\s]+", re.ASCII)
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def evaluate_node(node, leaves):
    if isinstance(node, ast.Constant):
        leaves.append(node.value)
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](evaluate_node(node.left, leaves), evaluate_node(node.right, leaves))
    raise SyntaxError


def score_countdown_oracle(response, ground_truth):
    """re + ast + Fraction. Returns format_ok, parsed, right_inputs, acc and value."""
    truth = json.loads(ground_truth)
    result = {"format_ok": 0.0, "parsed": 0.0, "right_inputs": 0.0, "acc": 0.0, "value": ""}
    tags = list(TAG.finditer(response))
    if [tag[0].lower() for tag in tags] != ["<answer>", "</answer>"]:
        return result
    expression = response[tags[0].end() : tags[1].start()].strip()
    if not expression:
        return result
    result["format_ok"] = 1.0
    if len(expression) > 200 or not ALLOWED.fullmatch(expression):
        return result
    leaves = []
    try:
        value = evaluate_node(ast.parse(" ".join(expression.split()), mode="eval").body, leaves)
    except (SyntaxError, ZeroDivisionError):
        return result
    result["parsed"] = 1.0
    result["value"] = str(value)
    if sorted(leaves) == sorted(truth["numbers"]):
        result["right_inputs"] = 1.0
        result["acc"] = float(value == truth["target"])
    return result


def score_knights_knaves_oracle(response, ground_truth, normalize):
    """The last box, one extra brace layer, then a set match. `normalize` is reasoning_gym's `_normalize_answer`."""
    expected = normalize(json.loads(ground_truth)["answer"])
    _, opening, rest = response.rpartition("\\boxed{")
    if not opening:
        return 0.0
    depth = 1
    for index, character in enumerate(rest):
        if character == "{":
            depth += 1
        elif character == "}":
            depth -= 1
            if depth == 0:
                answer = rest[:index].strip()
                if answer.startswith("{") and answer.endswith("}"):
                    answer = answer[1:-1]
                return float(normalize(answer) == expected)
    return 0.0
