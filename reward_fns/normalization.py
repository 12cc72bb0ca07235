"""Normalization of a typeset answer to a list of words, without its formatting.

Everything that is removed is listed here. Any other command or symbol (`\\neg`, `\\overline`, `?`, `/`) stays as a
separate word, so that it cannot change the meaning undetected.
"""

import re

_COMMANDS = (
    r"text(?:bf|it|rm|sf|tt|sc|sl|up|md|normal|style|bullet|endash|emdash|quote(?:dbl)?(?:left|right)?)?"
    r"|math(?:bf|it|rm|sf|tt|cal|bb|normal)|operatorname|boldsymbol|bm|emph|underline|[mhf]box|boxed|bf|it|rm|sf|tt"
    r"|displaystyle|scriptstyle|tiny|scriptsize|footnotesize|small|normalsize|large|huge"
    r"|q?quad|space|enspace|thinspace|hfill|newline|linebreak|par|cr|substack|shortstack|atop|item|bullet|cdot"
    r"|hline|(?:top|mid|bottom)rule|left|right|bigg?[lr]?|[lr]brace|[lr]brack|[lr]angle|mid|vert|colon"
)
_LENGTH = r"-?[0-9.]{1,8} ?(?:pt|em|ex|mm|cm|in|mu|px)"
_COLUMNS = rf"\{{(?:[lcr| ]|p\{{{_LENGTH}\}}|@\{{(?:\\q?quad|[\\,;: ]{{0,8}})\}}){{1,40}}\}}"
_MARKUP = (
    rf"\\(?:(?:{_COMMANDS})(?![a-z])"
    rf"|(?:begin|end)\s?\{{[a-z]{{1,20}}\*?\}}(?:\[[tcb]\])?(?:\s?{_COLUMNS})?"
    rf"|[hv]space\*?\{{{_LENGTH}\}}"
    r"|(?:text)?color\{[a-z]{1,20}\}"
    rf"|\\(?:\[{_LENGTH}\])?"
    r"|[\s,;:!&_#$|(){}\[\]])"
)
_replace_latex = re.compile(_MARKUP).sub

_ARROW = "\N{RIGHTWARDS ARROW}"
_UNICODE_SEPARATORS = (
    "\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb"  # quotes
    "\u2010\u2011\u2012\u2013\u2014\u2212"  # hyphens and dashes
    "\u2022\u00b7"  # bullets
    "\u3001\u3002\uff08\uff09\uff0c\uff1a\uff1b"  # CJK punctuation
)
_SEPARATORS = ".,:;=-+()[]{}&|$*_`#'\"~" + _UNICODE_SEPARATORS
_find_words = re.compile(rf"[^\s{re.escape(_SEPARATORS)}]+").findall
_ASCII_SEPARATORS_TO_SPACES = bytes(32 if chr(code) in _SEPARATORS else code for code in range(256))

# A tilde is LaTeX's space, but "~knight" and "~=" negate and "~~" strikes out.
_NEGATING_TILDE = re.compile(r"~~|(?<![^\s(])~(?=[a-z=])|(?<!~)=~(?=[a-z])")

# Other symbols whose meaning depends on their neighbors: (the character that must be present, pattern, replacement).
_CONTEXTUAL_REWRITES = [
    ("!", re.compile(r"(?<=[a-z}*])!(?![^\s}*])"), " "),  # an exclamation, unlike "!knight" and "!="
    ("|", re.compile(r"\|\|"), " or "),
    (">", re.compile(r"[-=]>"), f" {_ARROW} "),
    (">", re.compile(r"<br ?/?>|^ {0,8}>", re.MULTILINE), " "),
    *((arrow, re.compile(arrow), f" {_ARROW} ") for arrow in (_ARROW, "\N{RIGHTWARDS DOUBLE ARROW}")),
    (")", re.compile(r"\b(?:[a-l]|[ivx]{1,4})\)"), " 1 "),  # lettered lists count as numbered ones
    ("\\", re.compile(r"\\"), r" \\"),  # a command that was not removed starts a word
]


def split_words(text: str) -> list[str]:
    """Return the words and meaningful symbols of `text`, in lower case."""
    text = text.lower()
    if "~" in text:
        text = _NEGATING_TILDE.sub(" not ", text)
    if "\\" in text:
        text = _replace_latex(" ", text)
    for character, pattern, replacement in _CONTEXTUAL_REWRITES:
        if character in text:
            text = pattern.sub(replacement, text)
    if text.isascii():  # the same words, several times faster
        return text.encode().translate(_ASCII_SEPARATORS_TO_SPACES).decode().split()
    return _find_words(text)
