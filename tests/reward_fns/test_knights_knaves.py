import itertools
import json
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reasoning_gym.logic import knights_knaves as gym

from reward_fns import compute_score
from reward_fns.knights_knaves import REFERENCE_ROLES, parse_reference_pairs
from tests.reward_fns.oracles import score_knights_knaves_oracle
from tests.reward_fns.samples import create_knights_knaves_truth, format_assignment

DATA_SOURCE = "knights_and_knaves"
NAMES = ["Liam", "William", "Ella"]
ROLES = ["knight", "knave", "knight"]
TRUTH = create_knights_knaves_truth(NAMES, ROLES)
CORRECT = format_assignment(NAMES, ROLES)
VOCABULARIES = [tuple(term.split()[1] for term in pair) for pair in gym.KNIGHT_KNAVE_PAIRS]
normalize = gym.KnightsKnavesDataset._normalize_answer

# (the answer pattern, one clause, the separator). N is a name, R a role and I the clause's number.
LAYOUTS = [
    ("…", "N is a R", ", "),
    ("{….}", "N is an R", ", and "),
    (r"\text{…}", "N is a R", " and "),
    (r"{\text{…!}}", "N is a R", ", while "),
    ("…", r"\text{N is a R}", r",\ "),
    ("…", r"\text{N}\text{ is a }\mathbf{R}", r",\quad "),
    ("…", r"\mathrm{N\ is\ a\ R}", r"\;\land\;"),
    ("…", r"N~is~a~R", r",\,~"),
    ("…", r"{\bf N}\colon\!\textcolor{red}{\textsc{R}}", r"\hspace{1.5em}"),
    ("\n\\begin{aligned}\n…\n\\end{aligned}\n", r"&\text{N is a R,}", " \\\\\n"),
    (r"\begin{array}{l}…\end{array}", "N: R", "\\\\"),
    (r"\begin{array}{|l|c|}\hline\text{Name}&\text{Role}\\\hline …\end{array}", "N & R", r"\\[4pt]"),
    (r"\left\{\begin{array}{@{}l@{\quad}p{2cm}}…\end{array}\right.", "N &= R", r"\\ "),
    (r"\begin{cases}…\end{cases}", r"N \rightarrow R", r"\newline "),
    (r"\displaystyle\substack{…}", r"N\Rightarrow R", r"\\"),
    (r"\{…\}", "(N, R)", ", "),
    (r"\begin{itemize}…\end{itemize}", r"\item $N$ is a \emph{R}", "\n"),
    ("{…}", '"N": "R"', ", "),
    ('"…"', "N is a R", "; "),
    ("\u201c…\u201d", "N\u2014R", "\uff0c"),
    ("…", "N\u00a0\u2192R", "\u3001"),
    ("…", "N -> R", " | "),
    ("…", "N-R", " & "),
    ("…", "N=R", ";"),
    ("…", "N (R)", " "),
    ("…", "(I) N is a R", "\n"),
    ("…", "I. **N** is a *R*.", "\r\n"),
    ("…", "a) N: `R`", "<br>"),
    ("…", "- __N__: R", "\n"),
    ("…", "> \u2022 N is the R", "\n"),
    ("| Person | Identity |\n|---|:-:|\n…", "| N | R |", "\n"),
    (r"\textbf{Final Answer:} …", "N is a R", ", "),
    ("The answer is: …", "N is also a R", ", but "),
    ("…", "R: N", ", "),
]
HEDGES = [
    *["R or a O", "R/O", "R and a O", "R, O", "R (O)", r"R \lor O", "R|O", "R-O", "R?", "R (maybe)", "R (50\\%)"],
    *["not a R", "never a R", "no R", "probably a R", "either a R", "non-R", "R if Ella is", "R (false)", "R: 0"],
    *[r"\neg R", r"\not R", r"\neq R", r"\overline{R}", r"\cancel{R}", r"\phantom{R}", r"\sim R", "\u00acR"],
    *["\u2260 R", "=\u0338 R", " !R", " != R", " ~R", " ~= R", "~~R~~", "<> R", "R \u274c", "R^c", "Rly"],
]


def score_answer(answer, truth=TRUTH, **options):
    return compute_score(DATA_SOURCE, f"So \\boxed{{{answer}}}.", truth, **options)


def format_layout(layout, pairs):
    answer_pattern, clause, separator = layout
    clauses = []
    for number, (name, role) in enumerate(pairs, 1):
        fields = {"N": name, "R": role, "I": str(number)}
        clauses.append(substitute_fields(clause, fields))
    return answer_pattern.replace("…", separator.join(clauses))


def substitute_fields(pattern, fields):
    return r"\Rightarrow".join(part.translate(str.maketrans(fields)) for part in pattern.split(r"\Rightarrow"))


def generate_puzzle(rng):
    terms = rng.choice(VOCABULARIES)
    names = rng.sample(gym.COMMON_NAMES, rng.randint(2, 12))
    roles = [rng.choice(terms) for _ in names]
    pairs = list(zip(names, roles, strict=True))
    return pairs, terms, create_knights_knaves_truth(names, roles, terms)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_in_each_layout_only_the_correct_assignment_scores(layout):
    for roles in itertools.product(["knight", "knave"], repeat=3):
        result = score_answer(format_layout(layout, zip(NAMES, roles, strict=True)))
        assert result["pred"] == "".join("T" if role == "knight" else "F" for role in roles)
        assert result["score"] == result["acc"] == (list(roles) == ROLES)


def test_any_names_roles_order_and_case_score():
    rng = random.Random(0)
    for _ in range(1500):
        pairs, terms, truth = generate_puzzle(rng)
        pred = "".join("T" if role == terms[0] else "F" for _, role in pairs)
        rng.shuffle(pairs)
        case = rng.choice([str, str.upper, str.lower, str.title])
        answer = format_layout(rng.choice(LAYOUTS), [(case(name), case(role)) for name, role in pairs])
        result = score_answer(answer, truth)
        assert (result["reason"], result["pred"]) == ("correct", pred), answer


def test_no_wrong_or_hedged_assignment_scores():
    rng = random.Random(1)
    for _ in range(1500):
        pairs, terms, truth = generate_puzzle(rng)
        layout = rng.choice(LAYOUTS)
        name, role = pairs.pop(rng.randrange(len(pairs)))
        other_role = terms[role == terms[0]]
        unknown_name = rng.choice([n for n in gym.COMMON_NAMES if n != name and n not in dict(pairs)])
        unknown_role = rng.choice(sorted(gym.VALID_ROLES - set(terms)))
        for replacement in [
            [],
            [(name, other_role)],
            [(name, unknown_role)],
            [(name, role), (name, other_role)],
            [(name, other_role), (name, role)],
            [(unknown_name, role)],
            [(name, role), (unknown_name, role)],
            [(f"{name} or {unknown_name}", role)],
            [(name, substitute_fields(rng.choice(HEDGES), {"R": role, "O": other_role}))],
        ]:
            index = rng.randint(0, len(pairs))
            answer = format_layout(layout, pairs[:index] + replacement + pairs[index:])
            assert score_answer(answer, truth)["score"] == 0, answer


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ("Liam and Ella are both knights, and William is a knave", "correct"),
        (r"\text{Knights: Liam, Ella;} \\ \text{Knave: William}", "correct"),
        ("The knights are Liam and Ella. The knave is William.", "correct"),
        (f"{CORRECT} {CORRECT}", "correct"),
        ("Knight: Liam, Ella; Knave: William", "correct"),
        ("Only William is a knave; Liam and Ella are knights", "correct"),
        ("Liam and Ella are the only knights, William is a knave", "correct"),
        ("The only knave is William. Knights: only Liam and Ella.", "correct"),
        ("Only Liam is a knight, Ella is a knight, William is a knave", "contradiction"),
        ("Knights: Liam, Ella. Knaves: none. Knaves: William.", "contradiction"),
        ("Knight: Liam, Ella; Knave: William, Ella", "contradiction"),
        ("Only William is a knave", "wrong_people"),
        ("Liam is a knight || William is a knave || Ella is a knight", "unreadable"),
        (f"not \\boxed{{{CORRECT}}}", "unreadable"),
        ("Liam, William and Ella are all knaves", "wrong_roles"),
        ("Knights: none. Knaves: Liam, William, Ella", "wrong_roles"),
        (f"{CORRECT} Liam is a knave.", "contradiction"),
        ("Knights: Liam, Ella; knaves: William, Ella", "contradiction"),
        ("William is a knave, Ella is a knight", "wrong_people"),
        (f"{CORRECT} Bella is a knight.", "wrong_people"),
        ("Liam, Ella is a knight, William is a knave", "unreadable"),
        ("Liam or Ella are knights, William is a knave", "unreadable"),
        ("Liam is a knight -> William is a knave, Ella is a knight", "unreadable"),
        ("Liam is a knight or William is a knave or Ella is a knight", "unreadable"),
        ("Liam is a knight/knave, William is a knight/knave, and Ella is a knight/knave", "unreadable"),
        (f"It is false that {CORRECT}", "unreadable"),
        (f"{CORRECT} Or the reverse.", "unreadable"),
        (f"{CORRECT} Bob.", "unreadable"),
        ("knight, knave, knight", "unreadable"),
        (" {} ", "empty_answer"),
    ],
)
def test_semantic_reasons(answer, reason):
    assert score_answer(answer)["reason"] == reason


def test_both_plurals_of_hero():
    truth = create_knights_knaves_truth(["Jack", "Jackson"], ["hero", "hero"], ("hero", "villain"))
    assert [score_answer(f"Jack and Jackson are {word}", truth)["acc"] for word in ("heroes", "heros")] == [1, 1]


@pytest.mark.parametrize("rule", ["semantic", "reference"])
@pytest.mark.parametrize(
    ("response", "reason"),
    [
        ("\\boxed{{…}}", "correct"),
        ("\\boxed{{}} so \\boxed{Liam is a knave} no, $\\boxed{…}$ {", "correct"),
        ("\\boxed{\\boxed{…}}", "correct"),
        ("\\boxed{…} is in \\boxed form", "correct"),
        ("…", "no_answer"),
        ("\\boxed{…} within \\boxed{{}}", "empty_answer"),
        ("\\boxed{…} wait, \\boxed{Liam", "unclosed_box"),
        ("\\boxed{{…}", "unclosed_box"),
    ],
)
def test_only_the_last_box_counts(response, reason, rule):
    assert compute_score(DATA_SOURCE, response.replace("…", CORRECT), TRUTH, rule=rule)["reason"] == reason


@pytest.mark.parametrize(
    ("response", "semantic", "reference"),
    [
        ("\\boxed{\\text{…}}", 1, 0),
        ("\\boxed{{{…}}}", 1, 0),
        ("\\boxed {…}", 1, 0),
        ("\\boxed{…} no: \\boxed {Liam is a knave}", 0, 1),
        ("\\boxed{Liam is a knight and a knave, William is a knave, Ella is a knight}", 0, 1),
        ("\\boxed{Not this: …}", 0, 1),
    ],
)
def test_responses_on_which_the_rules_differ(response, semantic, reference):
    response = response.replace("…", CORRECT)
    for options, expected in [({}, semantic), ({"rule": "semantic"}, semantic), ({"rule": "reference"}, reference)]:
        result = compute_score(DATA_SOURCE, response, TRUTH, **options)
        assert (result["score"], result["acc"], result["acc_reference"]) == (expected, expected, reference)


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        ("<1>, <2>, and <3>.", "correct"),
        ("So:\n1. $<3>$\n2. $<1>$\n3. $<2>$", "correct"),
        ("\\boxed{<1> \\quad <2> \\quad <3>}", "correct"),
        ("\\boxed{Ella is a knave} was a mistake. <1> <2> <3>", "correct"),
        ("<1> <2> \\boxed{Ella is a knave}", "wrong_roles"),
        ("\\boxed{Ella is a knave} <1> <2> <3>", "contradiction"),
        ("<1> <3>", "wrong_people"),
        ("<1> is wrong. <2> <3>", "wrong_people"),
        ("<1> or <2> or <3>", "unreadable"),
        ("\\boxed{Liam is a knave} or <1> <2> <3>", "unreadable"),
        ("Maybe <1> <2> <3>", "unreadable"),
        ("<1> <2> <3>. Or the reverse.", "unreadable"),
        ("\\boxed{William} \\boxed{Liam and Ella are knights}", "unreadable"),
        (f"\\boxed{{Liam, William and Ella are knaves}}, or maybe \\boxed{{{CORRECT}}}", "unreadable"),
        ("<1> <2> </think> <3>", "wrong_people"),
    ],
)
def test_adjacent_boxes_form_one_answer(pattern, reason):
    response = pattern
    for index, (name, role) in enumerate(zip(NAMES, ROLES, strict=True), start=1):
        response = response.replace(f"<{index}>", f"\\boxed{{{name} is a {role}}}")
    assert compute_score(DATA_SOURCE, response, TRUTH)["reason"] == reason


WORDS = [*NAMES, *sorted(gym.VALID_ROLES), "KNIGHT", "\u212anave", "is", "a", "An", "and", " and ", "AND", "not"]
SEPARATORS = [" "] * 12 + [
    "",
    ".",
    ",",
    "(",
    ")",
    "\n",
    "\t",
    "\u00a0",
    "\x1c",
    ":",
    "{",
    "}",
    "\\",
    "\\boxed{",
    "\u0130",
]


def test_reference_pairs_equal_reasoning_gyms():
    assert REFERENCE_ROLES == gym.VALID_ROLES
    rng = random.Random(2)
    for _ in range(10_000):
        text = "".join(rng.choice(WORDS) + rng.choice(SEPARATORS) for _ in range(rng.randrange(12)))
        text = rng.choice(["", " ", " and "]) + text
        assert parse_reference_pairs(text, REFERENCE_ROLES) == normalize(text), text


def test_the_reference_rule_equals_the_oracle_on_mutated_answers():
    rng = random.Random(3)
    scores = []
    for _ in range(5000):
        words = rng.choice(["\\boxed{ … }", "\\boxed{{…}}", "\\boxed{ { … } }"]).replace("…", CORRECT).split(" ")
        for _ in range(rng.randrange(3)):
            words.insert(rng.randint(0, len(words)), rng.choice(WORDS + SEPARATORS))
        response = " ".join(words)
        scores.append(score_knights_knaves_oracle(response, TRUTH, normalize))
        assert compute_score(DATA_SOURCE, response, TRUTH, rule="reference")["score"] == scores[-1], response
        assert compute_score(DATA_SOURCE, response, TRUTH)["acc_reference"] == scores[-1], response
    assert 0.2 < sum(scores) / len(scores) < 0.8


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.text(max_size=6) | st.sampled_from(WORDS + SEPARATORS + HEDGES), st.integers(0, len(CORRECT)))
def test_no_inserted_text_makes_an_answer_score_on_another_solution(text, index):
    answer = CORRECT[:index] + text + CORRECT[index:]
    for roles in itertools.product(["knight", "knave"], repeat=3):
        if list(roles) != ROLES:
            assert score_answer(answer, create_knights_knaves_truth(NAMES, roles))["score"] == 0


@pytest.mark.parametrize("rule", ["semantic", "reference"])
def test_reasoning_gyms_own_items_score(rule):
    dataset = gym.KnightsKnavesDataset(gym.KnightsKnavesConfig(n_people=3, size=40, seed=0))
    for item in dataset:
        result = score_answer(item["answer"], json.dumps({"answer": item["answer"], **item["metadata"]}), rule=rule)
        assert result["acc"] == 1
        assert result["pred"] == "".join("T" if is_truthful else "F" for is_truthful in item["metadata"]["solution"])


def test_a_mapping_with_numpy_values_and_its_own_words():
    terms = {"knight": np.str_("Elf"), "knave": "orc"}
    truth = {
        "answer": "Zoë is an elf, and Bo is an orc.",
        "names": np.array(["Zoë", "Bo"]),
        "knight_knave_terms": terms,
    }
    assert [score_answer(text, truth)["acc_reference"] for text in ("Bo orc, ZOË elf", "Bo elf, Zoë orc", "x")] == [
        1,
        0,
        0,
    ]
    assert score_answer("Bo: orc, ZOË: elf", truth)["acc"] == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"answer": "No valid solution exists."}, "'answer' must"),
        ({"answer": None}, "'answer' must"),
        ({"answer": f"{CORRECT} Ella is a knave."}, "'answer' must"),
        ({"names": NAMES[:2]}, "'answer' must"),
        ({"knight_knave_terms": {"knight": "sage", "knave": "fool"}}, "'answer' must"),
        ({"knight_knave_terms": {"knight": "sage"}}, "'knight_knave_terms' must"),
        ({"knight_knave_terms": ["knight", "knave"]}, "'knight_knave_terms' must"),
        ({"names": []}, "non-empty list"),
        *[({"names": [*NAMES, name]}, "distinct single words") for name in ("ELLA", "Mary Ann", "A", "Knight", 3)],
    ],
)
def test_an_invalid_ground_truth_raises_even_without_an_answer(change, cause):
    with pytest.raises(ValueError, match=f"Invalid ground_truth.*{cause}"):
        compute_score(DATA_SOURCE, "", json.dumps(json.loads(TRUTH) | change))
