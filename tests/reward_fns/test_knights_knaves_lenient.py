import itertools
import random

import pytest

from reward_fns import compute_score, is_correct_lenient
from tests.reward_fns.samples import ASSERTING_CONTEXTS, HEDGING_CONTEXTS, create_knights_knaves_truth

DATA_SOURCE = "knights_and_knaves"
NAMES = ["Liam", "William", "Zoë"]
ROLES = ("knight", "knave")
TRUTHS = {roles: create_knights_knaves_truth(NAMES, roles) for roles in itertools.product(ROLES, repeat=3)}
SOLUTION = ("knight", "knave", "knave")
SENTENCE = "Liam is a knight, William is a knave, and Zoë is a knave"

# A clause about the people {a} and {b}, and its truth value given whether each has the role {role}.
CLAUSES = [
    ("{a} is a {role}", lambda a, b, count: a),
    ("**{a}**: {role}", lambda a, b, count: a),
    ("{a} must be a {role}", lambda a, b, count: a),
    ("{a} is a {role} ({description})", lambda a, b, count: a),
    ("{a} is a {description}", lambda a, b, count: a),
    ("{a} and {b} are {role}s", lambda a, b, count: a and b),
    ("{role}: {a}", lambda a, b, count: a),
    ("{role}: {a}, {b}", lambda a, b, count: a and b),
    ("{role}s: none", lambda a, b, count: count == 0),
    ("only {a} is a {role}", lambda a, b, count: a and count == 1),
    ("{a} is the only {role}", lambda a, b, count: a and count == 1),
    ("everyone is a {role}", lambda a, b, count: count == 3),
    ("not everyone is a {role}", lambda a, b, count: count < 3),
    ("{a} is not a {role}", lambda a, b, count: not a),
    ("{a} isn't a {role}", lambda a, b, count: not a),
    ("{a} \u2260 {role}", lambda a, b, count: not a),
    ("neither {a} nor {b} is a {role}", lambda a, b, count: not a and not b),
    ("{a} or {b} is a {role}", lambda a, b, count: a or b),
    ("{a} is a {role} || {b} is a {role}", lambda a, b, count: a or b),
    ("if {a} is a {role} then {b} is a {role}", lambda a, b, count: not a or b),
    ("{a} is a {role} => {b} is a {role}", lambda a, b, count: not a or b),
    ("{a} is a {role} ({other_description})", lambda a, b, count: False),
    ("{a} may be a {role}", lambda a, b, count: True),
    ("{a} is a {role}?", lambda a, b, count: True),
    ("{a} says {b} is a {role}", lambda a, b, count: True),
    ("~~{a} is a {role}~~", lambda a, b, count: True),
]
DESCRIPTIONS = {"knight": "truth-teller", "knave": "liar"}
# (the answer pattern, one clause, the separator between clauses)
LAYOUTS = [
    ("\\boxed{…}", "…", "; "),
    ("<answer>\n…\n</answer>", "- …", "\n"),
    ("<answer>\\boxed{\\text{…}}</answer>", "…", ". "),
    ("…", "\\boxed{…}", ", "),
    ("…", "<answer>…</answer>", "\n"),
    ("Answer: …", "…", "; "),
]


def get_accepted_solutions(response):
    return [roles for roles, truth in TRUTHS.items() if is_correct_lenient(DATA_SOURCE, response, truth)]


@pytest.mark.parametrize(
    "response",
    [
        "<answer> (1) Liam is a knight\n(2) William is a knave\n(3) Zoë is a knave </answer>",
        "Liam is a \\boxed{knight}, William is a \\boxed{knave}, and Zoë is a \\boxed{knave}.",
        "So:\n- **Liam**: $\\boxed{\\text{knight}}$\n- **William**: $\\boxed{knave}$\n- **Zoë**: $\\boxed{knave}$",
        "Knights: \\boxed{Liam}\nKnaves: \\boxed{William, Zoë}",
        "\\boxed{Liam is a knight}. Then \\boxed{William is a knave}. Finally, \\boxed{Zoë is a knave}.",
        "\\boxed{Liam is a knight (tells the truth), William is a knave (lies), Zoë is lying}",
        "\\boxed{Liam is a knight, and everyone else is a knave}",
        '<answer>```json\n{"knights": ["Liam"], "knaves": ["William", "Zoë"]}\n```</answer>',
        f"<answer>{SENTENCE}</answer> Therefore, {SENTENCE}.",
        f"Zoë cannot be a knight.\n\n### Conclusion\n{SENTENCE}.",
        f"Zoë cannot be a knight. The answer is: {SENTENCE}.",
        SENTENCE,
    ],
)
def test_other_notations_are_accepted_and_not_rewarded(response):
    assert get_accepted_solutions(response) == [SOLUTION]
    assert compute_score(DATA_SOURCE, response, TRUTHS[SOLUTION])["score"] == 0


@pytest.mark.parametrize(
    "answer", ["Everyone is a knave", "All three are knaves", '{"knights": [], "knaves": ["Liam", "William", "Zoë"]}']
)
def test_one_role_for_everyone(answer):
    assert get_accepted_solutions(f"<answer>{answer}</answer>") == [("knave",) * 3]


@pytest.mark.parametrize(
    "response",
    [
        "<answer>Liam is a knight, William is a knave</answer>",
        "<answer>Liam and William both are knaves</answer>",
        "<answer>Both are knaves</answer>",
        "<answer>All four are knaves</answer>",
        "<answer>Liam, the rest are knaves</answer>",
        "<answer>knight, knave, knave</answer>",
        f"<answer>{SENTENCE}, Bob is a knave</answer>",
        f"<answer>{SENTENCE}",
        f"<answer>Liam is a knave</answer> <answer>{SENTENCE}</answer>",
        f"<answer>{SENTENCE}</answer> \\boxed{{Liam is a knave}}",
        f"<answer>{SENTENCE}</answer> So Liam is a knave.",
        "<answer>Only Liam is a knave</answer> <answer>Everyone is a knave</answer>",
        f"Suppose {SENTENCE}",
        f"Answer: {SENTENCE}. No, wait.",
        "\\boxed{Liam is a knight}. No, he is a knave. \\boxed{William is a knave} \\boxed{Zoë is a knave}",
        "Liam is not a \\boxed{knight}, William is a \\boxed{knave}, Zoë is a \\boxed{knave}",
        "The knight is \\boxed{Liam}, \\boxed{William and Zoë are knaves}",
    ],
)
def test_incomplete_and_conflicting_answers_are_rejected(response):
    assert get_accepted_solutions(response) == []


@pytest.mark.parametrize("answer", [f"<answer>{SENTENCE}</answer>", f"Answer: {SENTENCE}"])
def test_the_context_must_assert_the_answer(answer):
    for context in HEDGING_CONTEXTS:
        assert get_accepted_solutions(context.replace("…", answer)) == [], context


def test_asserting_contexts_are_accepted():
    for context in ASSERTING_CONTEXTS:
        assert get_accepted_solutions(context.replace("…", f"<answer>{SENTENCE}</answer>")) == [SOLUTION], context


def test_the_reference_rule_does_not_make_a_hedge_acceptable():
    arguments = (DATA_SOURCE, f"\\boxed{{Maybe {SENTENCE}}}", TRUTHS[SOLUTION])
    assert compute_score(*arguments, rule="reference")["acc"] == 1
    assert not is_correct_lenient(*arguments, rule="reference")


def generate_answer(rng):
    """Return random clauses, mostly true of one assignment, and the assignments that satisfy all of them."""
    intended_roles = rng.choice(list(TRUTHS))
    clauses, models = [], list(TRUTHS)
    for first_index in rng.sample(range(3), 3) + rng.sample(range(3), rng.randint(0, 1)):
        second_index = (first_index + rng.randint(1, 2)) % 3
        role = intended_roles[first_index] if rng.random() < 0.9 else rng.choice(ROLES)
        pattern, is_true = rng.choice(rng.choice([CLAUSES, CLAUSES[:2], CLAUSES[:12]]))
        descriptions = {"description": DESCRIPTIONS[role], "other_description": DESCRIPTIONS[ROLES[role == "knight"]]}
        clauses.append(pattern.format(a=NAMES[first_index], b=NAMES[second_index], role=role, **descriptions))
        models = [
            roles
            for roles in models
            if is_true(roles[first_index] == role, roles[second_index] == role, roles.count(role))
        ]
    return clauses, models


def test_an_accepted_answer_has_the_solution_as_its_only_model(seed=0):
    rng = random.Random(seed)
    accepted_count = 0
    for _ in range(500):
        clauses, models = generate_answer(rng)
        answer_pattern, clause_layout, separator = rng.choice(LAYOUTS)
        response = answer_pattern.replace("…", separator.join(clause_layout.replace("…", clause) for clause in clauses))
        accepted_solutions = get_accepted_solutions(response)
        assert accepted_solutions in ([], models) and len(accepted_solutions) <= 1, response
        accepted_count += len(accepted_solutions)
    assert accepted_count > 50
