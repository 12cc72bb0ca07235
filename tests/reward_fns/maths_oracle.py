"""Values with a known meaning, written in many notations. Shares no code with the grader, and uses no SymPy.

Each generator returns a value, a perturbed value and a function that formats either one. Values are canonical, so
two of them are equivalent exactly when they are equal in Python.
"""

from decimal import Decimal, localcontext
from fractions import Fraction


def generate_fraction(random):
    numerator = random.choice([-1, 1, 1]) * random.randint(1, random.choice([9, 99, 10**6, 10**22]))
    return Fraction(numerator, random.choice([1, 1, 2, 3, 7, 8, 100, 10**9, 2**40, 3**30, 10**30]))


def generate_small_fraction(random):
    return Fraction(random.randint(-30, 30), random.choice([1, 1, 2, 3, 4]))


def perturb_number(random, value):
    perturbations = [
        -value,
        value + 1,
        value * 10,
        value / 10,
        value + Fraction(1, 10**25),
        value * (1 + Fraction(1, 10**8)),
    ]
    return random.choice([perturbed for perturbed in perturbations if perturbed != value])


def format_number(random, value, *, nested=True):
    sign, p, q = "-" * (value < 0), abs(value.numerator), value.denominator
    k = random.randint(2, 9)
    forms = [f"{p}/{q}", rf"\frac{{{p}}}{{{q}}}", rf"\dfrac{{{k * p}}}{{{k * q}}}", rf"{p} \cdot {q}^{{-1}}"]
    forms += [rf"\frac{{{k}({p})}}{{{k * q}}}", rf"\frac{{{p + k} - {k}}}{{{q}}}", rf"\frac{{\sqrt{{{p * p}}}}}{{{q}}}"]
    if q == 1:
        forms += [str(p), f"{p}.0", f"{p:,}".replace(",", random.choice(["{,}", ",\\!"])), rf"\mathbf{{{p}}}"]
    elif p > q:
        forms += [rf"{p // q}\frac{{{p % q}}}{{{q}}}"]
    if p < 10 and q < 10:
        forms += [rf"\frac{p}{q}"]
    if 10**200 % q == 0:
        with localcontext(prec=300):
            decimal = Decimal(p) / q
            mantissa, exponent = f"{decimal:e}".split("e")
            forms += [
                f"{decimal:f}",
                f"{decimal:E}",
                rf"{mantissa} \times 10^{{{int(exponent)}}}",
                rf"{decimal * 100:f}\%",
            ]
            forms += [] if nested else [f"{decimal:,f}", rf"\${decimal:f}", rf"{decimal:f} \text{{ dollars}}"]
    return random.choice([sign, sign.replace("-", "\u2212")]) + random.choice(forms)


def generate_number(random):
    value = generate_fraction(random)
    return value, perturb_number(random, value), lambda number: format_number(random, number, nested=False)


def generate_surd(random):
    """a + b * sqrt(c), with c square-free and b not 0."""
    a, b, c = generate_small_fraction(random), generate_fraction(random), random.choice([2, 3, 5, 6, 7])

    def format_value(value):
        a, b, c = format_number(random, value[0]), format_number(random, value[1]), value[2]
        return random.choice(
            [
                rf"{a} + ({b})\sqrt{{{c}}}",
                rf"\left({b}\right) \cdot \sqrt{c} + ({a})",
                rf"{a} + \frac{{({b})\sqrt{{{4 * c}}}}}{{2}}",
                rf"\frac{{{c}({b})}}{{\sqrt{{{c}}}}} + ({a})",
            ]
        )

    perturbations = [(perturb_number(random, a), b, c), (a, perturb_number(random, b), c), (a, b, 11)]
    return (a, b, c), random.choice(perturbations), format_value


def generate_polynomial(random):
    """scale * (x + low) * (x + high)."""
    scale, (low, high) = generate_fraction(random), sorted(random.sample(range(-9, 9), 2))

    def format_value(value):
        scale, low, high, x = value
        products = [
            f"({x} {low:+})({x} {high:+})",
            f"({x}^2 {low + high:+}{x} {low * high:+})",
            rf"({low * high} + {x}({x} {low + high:+}))",
        ]
        return f"({format_number(random, scale)}){random.choice(products)}"

    perturbations = [
        (perturb_number(random, scale), low, high, "x"),
        (scale, low, high + 1, "x"),
        (scale, low, high, "y"),
    ]
    return (scale, low, high, "x"), random.choice(perturbations), format_value


def generate_interval(random):
    """An interval, a ray (an end is None), or the complement of an interval."""
    low = generate_small_fraction(random)
    ends = random.choice([(low, low + 2), (low, low + 2), (None, low), (low, None)])
    closed = [end is not None and random.random() < 0.5 for end in ends]
    is_complement = None not in ends and random.random() < 0.4

    def format_range(low, high, is_low_closed, is_high_closed, as_inequality):
        low_text, high_text = (None if end is None else format_number(random, end) for end in (low, high))
        if not as_inequality:
            return f"{'(['[is_low_closed]}{low_text or r'-\infty'}, {high_text or r'\infty'}{')]'[is_high_closed]}"
        below, above = ("<", random.choice([r"\le", r"\leq", "≤", "<="])), (">", random.choice([r"\geq", ">="]))
        if high is None and random.random() < 0.5:
            return f"x {above[is_low_closed]} {low_text}"
        left = f"{low_text} {below[is_low_closed]} " if low_text else ""
        return f"{left}x" + (f" {below[is_high_closed]} {high_text}" if high_text else "")

    def format_value(value):
        low, high, is_low_closed, is_high_closed, is_complement = value
        as_inequality = random.random() < 0.5
        ranges = [(None, low, False, not is_low_closed), (high, None, not is_high_closed, False)]
        parts = [format_range(*each, as_inequality) for each in (ranges if is_complement else [value[:4]])]
        return (r" \text{ or } " if as_inequality else r" \cup ").join(random.sample(parts, len(parts)))

    value = [*ends, *closed, is_complement]
    perturbed, index = list(value), random.choice([index for index in (0, 1) if ends[index] is not None])
    if random.random() < 0.5:
        perturbed[index + 2] = not perturbed[index + 2]
    else:
        perturbed[index] += random.choice([1, Fraction(1, 10**12)])
    return tuple(value), tuple(perturbed), format_value


def generate_tuple(random):
    value = tuple(sorted({generate_small_fraction(random) for _ in range(3)} | {Fraction(99)}))

    def format_value(items):
        texts = [format_number(random, item) for item in items]
        column = r"\begin{pmatrix}" + r" \\ ".join(texts) + r"\end{pmatrix}"
        return random.choice([f"({', '.join(texts)})", rf"\left( {','.join(texts)} \right)", column])

    return (
        value,
        random.choice([value[::-1], (*value, value[0]), (perturb_number(random, value[0]), *value[1:])]),
        format_value,
    )


def generate_roots(random):
    value = frozenset({generate_small_fraction(random) for _ in range(2)} | {Fraction(99)})

    def format_value(items):
        texts = [format_number(random, item) for item in random.sample(sorted(items), len(items))]
        assignments = r" \text{ or } ".join(f"x = {text}" for text in texts)
        return random.choice([", ".join(texts), rf"\{{{', '.join(texts)}\}}", assignments])

    return (
        value,
        random.choice([value - {99}, value | {Fraction(98)}, value - {99} | {99 + Fraction(1, 10**9)}]),
        format_value,
    )


def generate_expression(random, depth):
    """Return an arithmetic expression's value, its text with the fewest brackets, and its precedence."""
    if not depth:
        return Fraction(number := random.randint(1, 12)), str(number), 4
    (a, a_text, a_level), (b, b_text, b_level) = (
        generate_expression(random, random.randrange(depth)) for _ in range(2)
    )

    def format_left(level):
        return a_text if a_level >= level else f"({a_text})"

    def format_right(level):
        return b_text if b_level >= level else f"({b_text})"

    forms = [
        (a + b, f"{a_text} + {format_right(2)}", 1),
        (a - b, f"{a_text} - {format_right(2)}", 1),
        (-a, f"-{format_left(3)}", 1),
        (a * b, format_left(2) + random.choice([r" \cdot ", r" \times ", "*"]) + format_right(3), 2),
        (a * b, f"{format_left(3)}({b_text})", 1.5),
        (a**2, f"{format_left(4)}^2", 3),
        (a // 1, rf"\lfloor {a_text} \rfloor", 4),
    ]
    if b:
        forms += [(a / b, rf"\frac{{{a_text}}}{{{b_text}}}", 3), (a / b, f"{format_left(2)}/{format_right(4)}", 2)]
    value, text, level = random.choice(forms)
    return Fraction(value), text, level


def generate_arithmetic(random):
    value, text, _ = generate_expression(random, 3)
    texts = iter([text])  # the reference
    perturbed = perturb_number(random, value)
    return value, perturbed, lambda number: next(texts, None) or format_number(random, number)


GENERATORS = [
    generate_number,
    generate_arithmetic,
    generate_surd,
    generate_polynomial,
    generate_interval,
    generate_tuple,
    generate_roots,
]

FINAL_FORMS = [r"\boxed{CORRECT}", r"So $\boxed{CORRECT}$.", r"<think>\boxed{WRONG}</think>\[ \boxed {CORRECT} \]"]
FINAL_FORMS += [r"I get \boxed{WRONG}. That is wrong, it is \boxed{CORRECT}.", "Step 3.\nThe answer is $CORRECT$."]
# Each mentions the correct value without giving it as the one final answer.
NON_FINAL_FORMS = [r"<think>\boxed{CORRECT}", r"\boxed{CORRECT}</think>\boxed{WRONG}", r"\boxed{CORRECT}. No, \boxed{"]
NON_FINAL_FORMS += [r"\boxed{CORRECT}. That is wrong.", r"\boxed{CORRECT} or \boxed{1234567}", "I stopped at CORRECT"]
NON_FINAL_FORMS += [
    r"\boxed{1234567} or \boxed{CORRECT}",
    r"\boxed{CORRECT \text{ or } 1234567}",
    r"It is not \boxed{CORRECT}",
]


def generate_cases(random, generator):
    """Return a reference, and responses to it with whether each is correct."""
    value, perturbed, format_value = generator(random)

    def format_response(form, correct, wrong):
        return form.replace("CORRECT", format_value(correct)).replace("WRONG", format_value(wrong))

    return format_value(value), [
        (format_response(random.choice(FINAL_FORMS), value, perturbed), True),
        (format_response(random.choice(FINAL_FORMS), perturbed, value), False),
        (format_response(random.choice(NON_FINAL_FORMS), value, perturbed), False),
    ]
