"""Normalization of an answer's notation, and exact parsing of plain numbers. Standard library only."""

import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from unicodedata import normalize

# At most four exponent digits: the value is computed exactly, outside the worker's timeout.
DECIMAL = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,4}(?![0-9]))?"
FUNCTIONS = r"(?:(?:arc)?(?:sin|cos|tan|cot|sec|csc)|sinh|cosh|tanh|ln|log|exp)(?![a-zA-Z])"
BRACE_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
# The significant digits from which a decimal is treated as the rounding of a value with no finite decimal expansion.
ROUNDED_ANSWER_DIGITS = 6
ROUNDED_REFERENCE_DIGITS = 14  # only a printed float: a shorter reference is exact
MIN_DECIMAL_PLACES = 6  # of a rounded decimal

_PARENTHESIZED = r"\(((?:[^()]|\([^()]*\))*)\)"
_ONE_TOKEN = r"([0-9a-zA-Z]|\\[a-zA-Z]+)"
_SYMBOLS = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u00d7": r"\times ", "÷": r"\div ", "·": r"\cdot ", "⋅": r"\cdot ", "π": r"\pi "}
    | {"∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "±": r"\pm ", "\u222a": r"\cup ", "∈": r"\in "}
    | {"√": r"\sqrt ", "≈": r"\approx ", "∅": r"\emptyset ", "~": " "}
    | {chr(code): normalize("NFKC", chr(code)) for code in range(0xFF01, 0xFF5E)}  # full-width ASCII
    | {glyph: r"\frac{%s}{%s}" % tuple(normalize("NFKC", glyph).split("\u2044")) for glyph in "¼½¾⅓⅔⅛"}  # noqa: UP031
)
_SCALE_EXPONENTS = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}


def _expand_repeating_decimal(match: re.Match[str]) -> str:
    integer_part, fixed, period = match.groups()
    value = Fraction(f"0{integer_part}.{fixed}0") + Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(fixed))
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _expand_mixed_number(match: re.Match[str]) -> str:
    integer_part, numerator, denominator = (int(group) for group in match.groups() if group)
    return (
        rf"\frac{{{integer_part * denominator + numerator}}}{{{denominator}}}" if numerator < denominator else match[0]
    )


_Replacement = str | Callable[[re.Match[str]], str]
_REWRITE_RULES: list[tuple[str, _Replacement]] = [
    # Formatting
    (r"(?<=[0-9])(?:\{,\}|,\\! ?)(?=[0-9]{3}(?![0-9]))", ""),
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-zA-Z])|(?<!\\)(?:\\[!()\[\]]|\$)", ""),
    (r"(?<!\\)\\[ ,;:]|\\q?quad\b", " "),
    (r"\s+", " "),
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (r"\\(le|ge|ne)q(?:slant)?(?![a-zA-Z])", r"\\\1"),
    (r"[⁻⁰¹²³⁴-⁹]+", lambda match: "^{" + normalize("NFKC", match[0]).replace("\u2212", "-") + "}"),
    (rf"\\(?:mathbf|boldsymbol|bm|operatorname) ?({BRACE_GROUP})", lambda match: match[1][1:-1]),
    (r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|it)|mbox) ?\{", r"\\text{"),
    (r"\\text\{ ?(|[ei]|or|and|percent|\\?%|[-+0-9.,]+) ?\}", r" \1 "),
    (r"  +", " "),
    (r" *(?:\\?%|\bper ?cent\b)", "%"),
    (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree", "°"),
    (
        rf"(?<=[0-9]) ?(\\text\{{ ?)?({'|'.join(_SCALE_EXPONENTS)})\b",
        lambda match: rf"\times 10^{{{_SCALE_EXPONENTS[match[2]]}}} {match[1] or ''}",
    ),
    (r"\\text\{ ?\}", ""),
    # Plain-text operators
    (r"\*\*", "^"),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (r"(?<![\\a-zA-Z])inf(?:inity)?\b", r"\\infty"),
    (rf"(?<![\\a-zA-Z])(sqrt|pi\b|{FUNCTIONS})", r"\\\1"),
    # Arguments without braces
    (r" ?([_^]) ?", r"\1"),
    (rf"(\^|\\sqrt) ?{_PARENTHESIZED}", r"\1{\2}"),
    (r"([_^]|\\sqrt) ?(-?[0-9]+(?:\.[0-9]+)?)", r"\1{\2}"),
    (rf"(\\sqrt) ?{_ONE_TOKEN}", r"\1{\2}"),
    (rf"(\\frac|\\binom) ?{_ONE_TOKEN}", r"\1{\2}"),
    (rf"((?:\\frac|\\binom) ?{BRACE_GROUP}) ?{_ONE_TOKEN}", r"\1{\2}"),
    # Other spellings of a rational number
    (r"(?<![0-9])([0-9]*)\.([0-9]*) ?\\(?:overline|bar) ?\{([0-9]+)\}", _expand_repeating_decimal),
    (r"(?<![0-9.])([0-9]+)(?: ?\\frac\{([0-9]+)\}\{([0-9]+)\}| ([0-9]+)/([0-9]+)(?![0-9.]))", _expand_mixed_number),
]
_REWRITES = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITE_RULES]

# Each unit's other names. Its symbol and their plurals are accepted too.
_UNIT_NAMES = {
    "mm": "millimeter millimetre", "cm": "centimeter centimetre", "m": "meter metre", "km": "kilometer kilometre",
    "in": "inch inches", "ft": "foot feet", "yd": "yard", "mi": "mile", "mg": "milligram", "g": "gram",
    "kg": "kilogram", "lb": "pound", "oz": "ounce", "ml": "milliliter millilitre", "l": "liter litre",
    "gal": "gallon", "s": "second", "min": "minute", "h": "hr hour", "day": "", "week": "", "month": "", "year": "",
    "mph": "", "dollar": "usd", "cent": "", "euro": "", "degree": "deg", "rad": "radian", "unit": "",
}  # fmt: skip
_UNITS = {
    name + plural: symbol
    for symbol, names in _UNIT_NAMES.items()
    for name in (symbol, *names.split())
    for plural in ("", "s")
    if len(name) > 1 or not plural
} | {"per": "/", "/": "/", "square": "2", "sq": "2", "cubic": "3", "^{2}": "2", "^{3}": "3"}
# A plural noun is a unit ("5 apples") unless it changes the value ("5 thirds").
_COUNT_NOUN = re.compile(
    r"people|children|(?:wo)?men|(?!(?:halves|thirds|quarters|tens|dozens|hundreds|thousands|\w*illions|\w*ths|perhaps"
    r"|plus|minus|\w*less|guess|equals|was|this|thus|fails)$)(?=\w*[aeiou])[a-z]{3,}s"
)
_UNIT_SUFFIX = re.compile(
    r"(?:(?<=[0-9})])|(?<=\\pi))(?: ?\\text\{([a-zA-Z ./]+)\}| ([a-zA-Z][a-zA-Z ./]+?))(\^\{[23]\})?"
    r"(?= ?(?:$|[,;)]|or\b|and\b))"
)
_GROUPED_DIGITS = re.compile(r"(?:[a-zA-Z] ?= ?)?[-+]? ?[1-9][0-9]{0,2}(?:([, ])[0-9]{3})+(?:\.[0-9]+)?%?")
_PLAIN_NUMBER = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?P<decimal>{DECIMAL})"
    rf"(?: ?(?:\\times|\\cdot|\*) ?10\^\{{(?P<exponent>[-+]?[0-9]{{1,4}})\}}| ?/ ?(?P<divisor>{DECIMAL}))?"
    rf"|\\frac\{{(?P<numerator>-?{DECIMAL})\}}\{{(?P<denominator>-?{DECIMAL})\}})(?P<percent>%?)"
)


def normalize_answer(text: str) -> str:
    """Return `text` with one LaTeX spelling for each construct. Its meaning does not change."""
    text = text.translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return " ".join(text.split()).removesuffix(".").rstrip()


def split_unit(text: str) -> tuple[str, frozenset[str]]:
    """Split normalized `text` into its magnitude and the symbols of its unit. Mixed units stay in the magnitude."""
    units = set()

    def remove_unit(match: re.Match[str]) -> str:
        words = re.findall(r"[a-z]+|/|\^\{.\}", f"{match[1] or match[2]} {match[3] or ''}".lower())
        if not words or not all(word in _UNITS or _COUNT_NOUN.fullmatch(word) for word in words):
            return match[0]
        units.add(frozenset(_UNITS.get(word, word) for word in words))
        return ""

    if re.search(rf"\\{FUNCTIONS}", text):
        text = re.sub(rf"({DECIMAL}) ?°", r"{\\frac{\1\\pi}{180}}", text)
    magnitude = _UNIT_SUFFIX.sub(remove_unit, text)
    for sign, unit in (("\\$", "dollar"), ("€", "euro"), ("°", "degree")):
        if sign in magnitude:
            magnitude = magnitude.replace(sign, " ")
            units.add(frozenset([unit]))
    if len(units) > 1:
        magnitude, units = text, set()
    magnitude = " ".join(re.sub(r"\\text\{([^{}]*)\}", r" \1 ", magnitude).split())
    # In any longer answer, such as (100,200), a comma separates values.
    if grouped := _GROUPED_DIGITS.fullmatch(magnitude):
        magnitude = magnitude.replace(grouped[1], "")
    return magnitude, next(iter(units), frozenset())


def parse_plain_number(text: str) -> Fraction | None:
    """Return the exact value of normalized `text` if it is a decimal, a fraction or a percentage, else None."""
    match = _PLAIN_NUMBER.fullmatch(text)
    if not match or not (divisor := Fraction(match["divisor"] or match["denominator"] or 1)):
        return None
    value = Fraction(match["decimal"] or match["numerator"]) * Fraction(10) ** int(match["exponent"] or 0) / divisor
    return (-value if match["sign"] == "-" else value) / (100 if match["percent"] else 1)


def get_rounding_tolerance(text: str, min_digit_count: int) -> Fraction:
    """Return half a unit of the last digit of the decimal `text`, or 0 below `min_digit_count` significant digits."""
    match = _PLAIN_NUMBER.fullmatch(text)
    if not match or not match["decimal"] or match["divisor"]:
        return Fraction(0)
    _, digits, last_exponent = Decimal(match["decimal"]).as_tuple()
    digit_count = len("".join(map(str, digits)).rstrip("0"))
    exponent = int(last_exponent) + len(digits) - digit_count + int(match["exponent"] or 0) - 2 * len(match["percent"])
    is_precise = digit_count >= min_digit_count and -exponent >= MIN_DECIMAL_PLACES
    return Fraction(10) ** exponent / 2 if is_precise else Fraction(0)


def is_terminating(denominator: int) -> bool:
    """Return whether a reduced fraction with this `denominator` has a finite decimal expansion."""
    return pow(10, denominator.bit_length(), denominator) == 0
