"""The Knights and Knaves verifier: the last box, or run of adjacent boxes, must give every person the correct role."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from .extraction import BoxError, Span, find_answer_spans, find_boxes, find_last_box_literal
from .ground_truth import create_error, read_fields, read_list
from .hedges import get_lead_in, is_alternative, is_hedged, strip_end_of_sequence
from .normalization import split_words
from .reasoning import strip_reasoning
from .registry import TaskSpec
from .result import Result, Stage, create_result

DATA_SOURCE_PREFIX = "knights_and_knaves"

REASONS = {
    "unclosed_think": Stage.NOTHING,
    "no_answer": Stage.NOTHING,
    "unclosed_box": Stage.NOTHING,
    "empty_answer": Stage.NOTHING,
    "unreadable": Stage.FORMAT_OK,
    "wrong_people": Stage.PARSED,
    "contradiction": Stage.RIGHT_INPUTS,
    "wrong_roles": Stage.RIGHT_INPUTS,
    "correct": Stage.CORRECT,
}
_RESULTS = {reason: create_result(reason, stage) for reason, stage in REASONS.items()}

# The reference rule accepts all of reasoning_gym's roles, whichever two the puzzle uses.
_TRUTH_TELLERS = ("knight", "pioneer", "saint", "hero", "angel", "altruist", "sage")
_LIARS = ("knave", "laggard", "sinner", "villain", "devil", "egoist", "fool")
REFERENCE_ROLES = frozenset(_TRUTH_TELLERS + _LIARS)


Pairs = set[tuple[str, str]]  # lowercase (name, role) pairs

# Each word becomes one letter, so that a regular expression can be the grammar. Besides these,
# N is a name, R a role and P a role's plural; "?" is anything else, and matches no rule.
_WORDS_BY_KIND = {
    "i": "is are \N{RIGHTWARDS ARROW} \\to \\rightarrow \\longrightarrow \\implies \\mapsto \\in",
    "a": "a an the",
    "&": "and but while whereas \\land \\wedge \N{LOGICAL AND}",
    "b": "both all also",
    "o": "only",
    "0": "none nobody \\emptyset \\varnothing \N{EMPTY SET}",
    "#": " ".join(map(str, range(1, 100))),
    "h": "final answer solution conclusion so thus hence therefore name person inhabitant role identity type",
    "?": "or not no nor never maybe",
}
GRAMMAR_WORDS = {word: kind for kind, words in _WORDS_BY_KIND.items() for word in words.split()}

_HEADING = r"(?:a?h+i?)?"
_JOINER = r"&?(?:#&?)?"  # no text may match a rule in two ways, or a failure would backtrack exponentially
# Several names share a role after them only when it is plural: "Ella, Liam is a knight" leaves Ella without one.
_NAMES_FIRST_CLAUSE = re.compile(r"o?Ni?b?(?:ao?)?R|[bo]?N(?:&?N)*i?b?(?:ao?)?P")
_ROLES_FIRST_CLAUSE = re.compile(r"a?o?[RP]i?(?:0|o?N(?:&?N)*)")
_match_names_first, _match_roles_first = (
    re.compile(rf"{_HEADING}(?:{_JOINER}(?:{clause.pattern}))+").fullmatch
    for clause in (_NAMES_FIRST_CLAUSE, _ROLES_FIRST_CLAUSE)
)


class Puzzle(NamedTuple):
    """The fields of a ground truth that the verifier uses, in lowercase."""

    names: list[str]
    roles: tuple[str, str]  # the truth-teller's, then the liar's
    reference_roles: frozenset[str]
    solution: Pairs
    solution_pred: str


def _get_puzzle(ground_truth: object) -> Puzzle:
    return _read_puzzle_cached(ground_truth) if isinstance(ground_truth, str) else _read_puzzle(ground_truth)


def _read_puzzle(ground_truth: object) -> Puzzle:
    answer, names, terms = read_fields(ground_truth, ("answer", "names", "knight_knave_terms"))
    if not isinstance(terms, (dict, Mapping)) or "knight" not in terms or "knave" not in terms:
        raise create_error("'knight_knave_terms' must be an object with 'knight' and 'knave'", terms)
    truth_teller, liar, *names = _read_distinct_words([terms["knight"], terms["knave"], *read_list("names", names)])
    roles = (truth_teller, liar)
    reference_roles = REFERENCE_ROLES if REFERENCE_ROLES.issuperset(roles) else REFERENCE_ROLES.union(roles)
    solution = parse_reference_pairs(answer, reference_roles) if isinstance(answer, str) else set()
    pred = _format_pred(dict(solution), names, roles)
    if not pred or len(solution) != len(names):
        raise create_error(f"'answer' must call each of 'names' either {truth_teller} or {liar}", answer)
    return Puzzle(names, roles, reference_roles, solution, pred)


# A prompt's samples share one ground truth, whose JSON is many kilobytes long.
_read_puzzle_cached = lru_cache(maxsize=1024)(_read_puzzle)


def _read_distinct_words(values: list[Any]) -> list[str]:
    words = [word for value in values if isinstance(value, str) and (word := value.lower()).isalpha()]
    if len(set(words)) != len(values) or not GRAMMAR_WORDS.keys().isdisjoint(words):
        raise create_error(
            "the two roles and the 'names' must be distinct single words, other than 'a' or 'is'", values
        )
    return words


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: object,
    extra_info: object = None,
    *,
    rule: str = "semantic",
    think_tag: str = "response",
    **other_options: Any,
) -> Result:
    """Return the result of `solution_str` on the puzzle in `ground_truth`, under `rule`."""
    puzzle = _get_puzzle(ground_truth)
    pairs_or_reason = reference = _extract_reference_pairs(solution_str, puzzle)
    if rule == "semantic":
        pairs_or_reason = _extract_semantic_pairs(
            strip_reasoning(solution_str, opened_by_prompt=think_tag == "prompt"), puzzle
        )
    reason, pred = _classify_pairs(pairs_or_reason, puzzle)
    result = _RESULTS[reason].copy()
    result["acc_reference"] = float(reference == puzzle.solution)
    result["pred"] = pred
    return result


def _extract_reference_pairs(response: str, puzzle: Puzzle) -> Pairs | str:
    """Return the pairs, or the `reason` if `response` has no answer."""
    try:
        answer = find_last_box_literal(response).strip()
    except BoxError as error:
        return str(error)
    if answer.startswith("{") and answer.endswith("}"):  # the prompt asks for `\boxed{{}}`
        answer = answer[1:-1].strip()
    return parse_reference_pairs(answer, puzzle.reference_roles) if answer else "empty_answer"


def _extract_semantic_pairs(text: str | None, puzzle: Puzzle) -> Pairs | str:
    if text is None:
        return "unclosed_think"
    try:
        boxes = find_boxes(text)
    except BoxError as error:
        return str(error)
    if not boxes:
        return "no_answer"
    answer = boxes[-1].get_content(text)
    if not answer.strip("{} \t\r\n"):
        return "empty_answer"
    pairs = parse_semantic_pairs(answer, puzzle.roles)
    return _read_with_earlier_boxes(text, boxes, pairs, puzzle) if pairs and len(boxes) > 1 else pairs


def _read_with_earlier_boxes(text: str, boxes: list[Span], last_pairs: Pairs, puzzle: Puzzle) -> Pairs:
    """Extend a last box that omits people with the adjacent boxes before it. Empty if the answer is hedged."""

    def get_gap(index: int) -> str:
        return text[boxes[index - 1].end : boxes[index].start]

    first_index = last_index = len(boxes) - 1
    if {name for name, _ in last_pairs} < set(puzzle.names):
        while first_index and all(GRAMMAR_WORDS.get(word) in ("&", "#") for word in split_words(get_gap(first_index))):
            first_index -= 1
    if first_index and is_alternative(get_gap(first_index)):
        return set()
    if first_index == last_index:
        return last_pairs
    start, end = boxes[first_index].start, boxes[-1].end
    is_readable = all(parse_semantic_pairs(box.get_content(text), puzzle.roles) for box in boxes[first_index:])
    if not is_readable or is_hedged(text[:start], text[end:]):
        return set()
    return parse_semantic_pairs(text[start:end], puzzle.roles)


def _classify_pairs(pairs: Pairs | str, puzzle: Puzzle) -> tuple[str, str]:
    """Return the `reason`, and `pred` if each person has exactly one of the puzzle's roles."""
    if isinstance(pairs, str):
        return pairs, ""
    if pairs == puzzle.solution:
        return "correct", puzzle.solution_pred
    if not pairs:
        return "unreadable", ""
    role_by_name = dict(pairs)
    if role_by_name.keys() != set(puzzle.names):
        return "wrong_people", ""
    if len(role_by_name) != len(pairs):
        return "contradiction", ""
    return "wrong_roles", _format_pred(role_by_name, puzzle.names, puzzle.roles)


def _format_pred(role_by_name: dict[str, str], names: list[str], roles: tuple[str, str]) -> str:
    """Return one letter per person, or "" if a person has no role or one from another puzzle's vocabulary."""
    letter_by_role = {roles[0]: "T", roles[1]: "F"}
    try:
        return "".join([letter_by_role[role_by_name[name]] for name in names])
    except KeyError:
        return ""


def parse_semantic_pairs(answer: str, roles: tuple[str, str]) -> Pairs:
    """Return the pairs with `roles` that `answer` asserts in any formatting; empty unless it is a plain assignment."""
    kind_by_word, role_by_word = _create_vocabulary(roles)
    words = split_words(answer)
    kinds = "".join([kind_by_word.get(word) or ("N" if word.isalpha() else "?") for word in words])
    if _match_roles_first(kinds):
        clause_pattern = _ROLES_FIRST_CLAUSE
        clauses = zip(words, kinds, strict=True)
    elif _match_names_first(kinds):
        clause_pattern = _NAMES_FIRST_CLAUSE
        clauses = zip(reversed(words), reversed(kinds), strict=True)  # now each role comes before its names too
    else:
        return set()
    pairs = set()
    role = ""
    for word, kind in clauses:
        if kind == "N":
            pairs.add((word, role))
        elif kind in "RP":
            role = role_by_word[word]
    if "o" in kinds or "0" in kinds:
        # "Only" and "none" give everyone else the other role, which exposes a contradicting clause.
        all_names = {name for name, _ in pairs}
        candidates = dict.fromkeys(roles, all_names)
        for clause in clause_pattern.finditer(kinds):
            if "o" in clause[0] or "0" in clause[0]:
                clause_words = words[clause.start() : clause.end()]
                role = next(role_by_word[word] for word in clause_words if word in role_by_word)
                candidates[role] = candidates[role].intersection(clause_words)
        for role, other_role in (roles, roles[::-1]):
            pairs.update((name, other_role) for name in all_names - candidates[role])
    return pairs


@lru_cache(maxsize=64)
def _create_vocabulary(roles: tuple[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the kind of each known word, and the role that each singular or plural denotes."""
    plurals = {role + ending: role for role in roles for ending in ("s", "es")}  # the prompt itself says "heros"
    kinds = GRAMMAR_WORDS | dict.fromkeys(plurals, "P") | dict.fromkeys(roles, "R")
    return kinds, plurals | {role: role for role in roles}


def parse_reference_pairs(answer: str, roles: frozenset[str]) -> Pairs:
    """Return the pairs in `answer` as reasoning_gym's `_normalize_answer` does: each of `roles` follows its name."""
    text = answer.lower().strip()
    for punctuation in ".,()":
        text = text.replace(punctuation, " ")
    pairs = set()
    previous = ""
    # Only an "and" between two spaces is removed. Any other counts as a name, as in reasoning_gym.
    for word in text.replace(" and ", " ").split():
        if word in roles:
            if previous:
                pairs.add((previous, word))
            previous = ""
        elif word not in {"is", "a", "an"}:
            previous = word
    return pairs


# The lenient rule rewrites other wordings into the semantic grammar.

_ANSWER_TAG = re.compile(r"</? ?answer ?>", re.IGNORECASE | re.ASCII)
_EMPTY_LIST = re.compile(r"(?<=:) ?\[ ?\]")
_LEAD_IN = re.compile(r"\A(?:(?:so|thus|hence|therefore|the|final|answer|solution|identities|roles|is|are) )+(?=\S)")
_CONNECTIVES = re.compile(r"\b(?:so|thus|hence|therefore|then|finally|indeed|always|who)\b ")
_NECESSITY = re.compile(r"\b(?:must|has to|have to) be\b")
# The truth-teller's, then the liar's: (a singular description, a plural description).
_ROLE_DESCRIPTIONS = (
    (r"truth ?teller|truthful|honest|(?:tells|telling) the truth", r"truth ?tellers|tell the truth"),
    (r"liar|lies|lying", r"liars|lie"),
)
_COUNT_WORDS = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
_REMAINDER = r"everyone else|everybody else|the rest|(?:all )?the others|all others"


def is_correct_lenient(final_text: str, ground_truth: object) -> bool:
    """Return whether the answers in `final_text` assert exactly the solution in `ground_truth`, and are not hedged."""
    names, roles, _, solution, _ = _get_puzzle(ground_truth)
    text = strip_end_of_sequence(final_text)
    spans = find_answer_spans(text)
    if not spans:
        return False
    span_pairs = [_parse_lenient_pairs(span.get_content(text), names, roles) for span in spans]
    start, end = spans[0].start, spans[-1].end
    if all(pairs == solution for pairs in span_pairs):
        start = spans[-1].start
    else:
        # The answer is split, so the text between its parts is read too.
        if not all(span_pairs):  # "Ella is a \boxed{knight}" starts before its box
            start -= len(get_lead_in(text[:start]))
        if _parse_lenient_pairs(text[start:end], names, roles) != solution:
            return False
    text_after = text[end:]
    is_restated = _parse_lenient_pairs(text_after, names, roles) == solution
    return not is_hedged(text[:start], "" if is_restated else text_after)


def _parse_lenient_pairs(answer: str, names: list[str], roles: tuple[str, str]) -> Pairs:
    answer = _EMPTY_LIST.sub(" none ", _ANSWER_TAG.sub(" ", answer).replace("```json", " "))
    text = " ".join(split_words(answer))
    text = _NECESSITY.sub("is", _CONNECTIVES.sub("", _LEAD_IN.sub("", text)))
    for role, (singular, plural) in zip(roles, _ROLE_DESCRIPTIONS, strict=True):
        # A description that follows its own role repeats it. Any other denotes the role.
        text = re.sub(rf"\b({role}(?:e?s)?) (?:an? )?(?:{singular}|{plural})\b", r"\1", text)
        text = re.sub(rf"\b(?:{singular})\b", role, text)
        text = re.sub(rf"\b(?:{plural})\b", f"{role}s", text)
    return parse_semantic_pairs(_expand_quantifier(text, names, roles), roles)


def _expand_quantifier(text: str, names: list[str], roles: tuple[str, str]) -> str:
    """Replace a final "everyone is a knight" or "the rest are knaves" with the names that it refers to."""
    words = set(text.split())
    omitted_names = [name for name in names if name not in words]
    if not omitted_names:
        return text
    if omitted_names == names:
        count_word = dict(enumerate(_COUNT_WORDS, start=2)).get(len(names), len(names))
        quantifier = rf"everyone|everybody|they|all(?: {len(names)}| {count_word})?(?: of them| inhabitants)?"
        quantifier += "|both" if len(names) == 2 else ""
    else:
        quantifier = _REMAINDER
    predicate = rf"(?:is |are )?(?:an? |all )?({'|'.join(roles)})(?:e?s)?"
    clause = re.search(rf"\b(?:and |but |while )?(?:{quantifier}) {predicate}\Z", text)
    if not clause:
        return text
    earlier_clauses = text[: clause.start()]
    if earlier_clauses and not parse_semantic_pairs(
        earlier_clauses, roles
    ):  # a name without a role would join the clause
        return text
    return f"{earlier_clauses} {' '.join(omitted_names)} are {clause[1]}s"


TASK_SPEC = TaskSpec(
    name="knights_knaves",
    data_source_prefix=DATA_SOURCE_PREFIX,
    compute_score=compute_score,
    options={"rule": ("semantic", "reference")},
    is_correct_lenient=is_correct_lenient,
    builder="data_builders.knights_knaves.task:TASK",
)
