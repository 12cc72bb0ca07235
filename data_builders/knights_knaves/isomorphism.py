"""Exact isomorphism of puzzles: people relabeled, and the operands of and / or / iff reordered.

The canonical form comes from color refinement, with ties broken by search (individualization and refinement).
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from data_builders.knights_knaves.statements import (
    AND,
    CLAIMS,
    IFF,
    IMPLIES,
    LYING,
    NOT,
    OPERATORS,
    OR,
    TRUTHFUL,
    Statement,
    Statements,
)

Colors = list[int]  # for each person, how many people have a lower color
Labels = dict[str, dict[int, str]]  # kind of claim -> person -> the character that stands for it

_OPENERS = {NOT: "!", AND: "&", OR: "+", IMPLIES: ">", IFF: "="}
_FIRST_LABEL = ord("A")  # above every other character of a form


def compute_canonical_form(statements: Statements) -> str:
    """Return a text that is equal for two values of `statements` exactly when they are isomorphic."""
    return min(form for form, _ in _iter_labelings(statements, [0] * len(statements), ()))


class IsomorphSet:
    """Puzzles, given as the JSON of their statements. `in` asks whether an isomorph is among them.

    Canonical forms are computed only for puzzles whose `count_keywords` are equal, which needs no JSON decoding.
    """

    def __init__(self) -> None:
        self._pending: dict[tuple[int, ...], list[str]] = defaultdict(list)
        self._forms: set[str] = set()

    def add(self, statements_json: str) -> None:
        """Add the puzzle with `statements_json`."""
        self._pending[count_keywords(statements_json)].append(statements_json)

    def __contains__(self, statements_json: str) -> bool:
        pending = self._pending.get(count_keywords(statements_json)) if self._pending else None
        if pending is None:
            return False
        while pending:
            self._forms.add(compute_canonical_form(json.loads(pending.pop())))
        return compute_canonical_form(json.loads(statements_json)) in self._forms


def count_keywords(statements_json: str) -> tuple[int, ...]:
    """Return the count of each operator and claim type in `statements_json`, which isomorphs have in common."""
    return tuple(map(statements_json.count, CLAIMS + OPERATORS))


def _iter_labelings(statements: Statements, colors: Colors, path: tuple[int, ...]) -> Iterator[tuple[str, Colors]]:
    """Yield the serialized puzzle and its labeling for each tie-break, pruning automorphic branches.

    `path` lists the people who were individualized so far.
    """
    colors = _refine_colors(statements, colors)
    tied = _list_tied(colors)
    if not tied:
        labels = _create_labels(colors)
        in_order = sorted(range(len(statements)), key=colors.__getitem__)
        yield ",".join([_serialize_statement(statements[person], labels) for person in in_order]), colors
        return

    lowest = min(colors[person] for person in tied)
    seen: set[tuple[str, tuple[int, ...]]] = set()
    for chosen in (person for person in tied if colors[person] == lowest):
        split = [color + (color == lowest and person != chosen) for person, color in enumerate(colors)]
        branch = set()
        for form, labeling in _iter_labelings(statements, split, (*path, chosen)):
            outcome = form, tuple(labeling[person] for person in (*path, chosen))
            # An equal form with equal labels on the path means that an automorphism maps this branch to a seen one.
            if outcome in seen:
                break
            branch.add(outcome)
            yield form, labeling
        seen |= branch


def _refine_colors(statements: Statements, colors: Colors) -> Colors:
    """Split colors by what each person says and, only when that stalls, by what is said about them."""
    people = range(len(statements))
    use_mentions = False
    while tied := _list_tied(colors):
        labels = _create_labels(colors)
        truthful, lying = labels[TRUTHFUL], labels[LYING]
        signatures: list[tuple[Any, ...]] = [(color,) for color in colors]
        for person in tied:
            saved_labels = truthful[person], lying[person]
            truthful[person], lying[person] = "*", "#"
            if use_mentions:
                mentions = sorted(
                    [(colors[speaker], _serialize_statement(statements[speaker], labels)) for speaker in people]
                )
                signatures[person] += (mentions,)
            else:
                signatures[person] += (_serialize_statement(statements[person], labels),)
            truthful[person], lying[person] = saved_labels
        ranked = sorted(signatures)
        finer = [ranked.index(signature) for signature in signatures]
        if finer == colors and use_mentions:
            break
        use_mentions, colors = finer == colors, finer
    return colors


def _list_tied(colors: Colors) -> list[int]:
    if len(set(colors)) == len(colors):
        return []
    counts = Counter(colors)
    return [person for person, color in enumerate(colors) if counts[color] > 1]


def _create_labels(colors: Sequence[int]) -> Labels:
    return {
        kind: {person: chr(_FIRST_LABEL + 2 * color + offset) for person, color in enumerate(colors)}
        for offset, kind in enumerate(CLAIMS)
    }


def _serialize_statement(statement: Statement, labels: Labels) -> str:
    head = statement[0]
    if head in labels:
        return labels[head][statement[1]]
    # Claims are most of a tree, so they are written here without a call.
    operands = [labels[o[0]][o[1]] if o[0] in labels else _serialize_statement(o, labels) for o in statement[1:]]
    if head != IMPLIES:
        operands.sort()
    return f"{_OPENERS[head]}{''.join(operands)})"
