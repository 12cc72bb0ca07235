"""Detection of hedges, negations and retractions in the text around an answer.

The text before an answer is free reasoning, so its last sentence is checked against a denylist. Any text after an
answer could retract it, so all of it is checked against an allowlist.
"""

import re

from .normalization import split_words

MAX_LEAD_IN_LENGTH = 400


def _create_word_set(*lines: str) -> frozenset[str]:
    return frozenset(" ".join(lines).split())


_ALTERNATIVE_WORDS = _create_word_set(
    r"or else either maybe perhaps possibly alternatively otherwise versus vs / \lor \vee",
    "\N{LOGICAL OR} \u6216 \u6216\u8005",  # the last two are "or" in Chinese
)
_HEDGE_WORDS = (_ALTERNATIVE_WORDS - {"/"}) | _create_word_set(
    r"""
    not no never neither nor cannot t isnt cant dont doesnt wrong incorrect incorrectly false invalid mistake mistaken
    fail fails failed reject rejected discard ignore disregard retract avoid except opposite reverse instead than
    if unless whether suppose supposing assume assuming hypothetically imagine example try attempt
    might may could probably likely unlikely presumably apparently seems seem conceivably arguably tentative
    tentatively doubt doubtful unclear approximately roughly closest almost another alternative option candidate
    \not \neg \lnot \ne \neq \approx \cancel \bcancel \xcancel \sout \overline \phantom <s> <del> ~~ != ?
    """,  # "t" is the last token of "isn't"
    "\N{NOT EQUAL TO} \N{NOT SIGN} \N{ALMOST EQUAL TO} \N{CROSS MARK} \N{BALLOT X}",
    "\u4e0d \u9519 \u8bb8 \u80fd",  # from "not", "wrong", "perhaps" and "possibly" in Chinese
)
_CONFIRMATION_WORDS = _create_word_set(
    r"""
    a all an and answer answers any are as assignment at because been both by calculation check checked checks
    complete conclusion condition conditions confirmed confirms consistent constraints correct correctly desired done
    each equal equals equation evaluates every everyone exactly explanation expression final finally first found gives
    given has have help helps hence here holds hope i in indeed inhabitants is it its matches meets need needed next
    number numbers obtain of once only operations our problem provided puzzle qed reach reached reaches requested
    required requirements result results s satisfied satisfies since so solution solved solves statement statements
    target thank thanks that the then therefore these this thus to true unique use used uses using valid
    value verification verified we which with works yields you
    \checkmark \blacksquare \square \therefore
    """,
    "\N{CHECK MARK} \N{HEAVY CHECK MARK} \N{WHITE HEAVY CHECK MARK}",
)

_SENTENCE_END = re.compile(r"[.!?]\s|[\n\u3002]")
_UNFINISHED_ENDINGS = (":", ",", "?", "...", "\N{HORIZONTAL ELLIPSIS}")
_find_tokens = re.compile(r"\\?[a-z]+|<s>|<del>|~~|!=|\S").findall
_DISCLAIMER = re.compile(r"not (?:sure|certain)|unsure|uncertain|guess|n['\u2019]t know|no solution", re.IGNORECASE)
_END_OF_SEQUENCE = re.compile(r"<\|(?:im_end|endoftext|eot_id|end_of_text)\|>|</s>")
_LATEX_COMMAND = re.compile(r"\\[a-zA-Z]+(?:\{[a-z*]+\})?")


def get_lead_in(text_before: str) -> str:
    """Return the suffix of `text_before` that introduces the answer: its last sentence, if that is unfinished."""
    text = text_before[-MAX_LEAD_IN_LENGTH:]
    end = None
    for start in reversed([0, *(boundary.end() for boundary in _SENTENCE_END.finditer(text))]):
        sentence = _LATEX_COMMAND.sub("", text[start:end]).rstrip(" \t\r\n*_")
        if any(map(str.isalpha, sentence)):  # skips list numbers and markup such as `\[`
            is_unfinished = end is None or sentence[-1].isalpha() or sentence.endswith(_UNFINISHED_ENDINGS)
            return text[start if is_unfinished else end :]
        end = start
    return text


def is_hedged(text_before: str, text_after: str) -> bool:
    """Return whether the answer between `text_before` and `text_after` may be hedged, negated or retracted."""
    return (
        bool(_DISCLAIMER.search(text_before[-MAX_LEAD_IN_LENGTH:]))
        or not _HEDGE_WORDS.isdisjoint(_find_tokens(get_lead_in(text_before).lower()))
        or not _CONFIRMATION_WORDS.issuperset(split_words(strip_end_of_sequence(text_after)))
    )


def is_alternative(gap: str) -> bool:
    """Return whether `gap`, the text between two answers, presents them as alternatives, as "or maybe" does."""
    words = split_words(gap)
    return bool(words) and _ALTERNATIVE_WORDS.issuperset(words)


def strip_end_of_sequence(text: str) -> str:
    """Return `text` without end-of-sequence tokens, which logs keep when they decode special tokens."""
    return _END_OF_SEQUENCE.sub("", text)
