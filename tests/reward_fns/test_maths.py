"""The math grader on responses whose grade is known."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib.util import find_spec
from random import Random

import pytest

from reward_fns.maths import MAX_ANSWER_CHARACTERS, MathsChecker, extract_answer, extract_reference
from tests.reward_fns.maths_oracle import GENERATORS, generate_cases

REFERENCE_COUNT = 12

# Not importorskip: only the worker process needs to import them.
pytestmark = pytest.mark.skipif(
    not (find_spec("sympy") and find_spec("latex2sympy2_extended")), reason="the math extra is not installed"
)


@pytest.fixture(scope="module")
def checker():
    with closing(MathsChecker()) as checker:
        yield checker


def parse_table(text):
    return [tuple(line.split("  ::  ")) for line in text.strip().splitlines()]


# reference :: answer
EQUAL = parse_table(r"""
4e-05  ::  0.00004
6.1e8  ::  6.1 \times 10^{8}
6.1E+8  ::  610,000,000
\frac{1}{2^{70}}  ::  2^{-70}
\$42  ::  42
42  ::  \$42.00
42  ::  42 \text{ dollars}
1250  ::  \$1{,}250
10,\!000  ::  10^4
35\%  ::  35\%
0.35  ::  35\%
35  ::  35 \text{ percent}
\frac{1}{3}  ::  33\frac{1}{3}\%
10\%, 20\%  ::  0.2, 0.1
\frac{1}{3}  ::  0.333333
\frac{1}{6}  ::  0.1\overline{6}
\sqrt{2}  ::  1.4142136
0.142857142857143  ::  \frac17
\sqrt{2}  ::  \sqrt2 \approx 1.414
-\frac{5}{2}  ::  -2\tfrac12
6  ::  2(3)
12  ::  2\binom{4}{2}
2500000  ::  2.5 \text{ million}
45^\circ  ::  45
\frac12  ::  \sin 30^\circ
9\pi  ::  9\pi \text{ cm}^2
8 \text{ cm}  ::  8 centimetres
7  ::  7 apples
1+\sqrt{2}  ::  \sqrt{3+2\sqrt{2}}
\frac{\sqrt{3}}{3}  ::  1/sqrt(3)
3  ::  \log_2 8
\ln 4  ::  2\ln 2
\frac{\pi}{4}  ::  \tan^{-1}(1)
2i  ::  (1+i)^2
\frac{n(n+1)}{2}  ::  \frac{n^2+n}{2}
\sin 2x  ::  2\sin x\cos x
2xy  ::  y \cdot 2x
5  ::  x = 2 + 3 = 5
x = 5  ::  5
y = 2x + 3  ::  4x - 2y + 6 = 0
f(x) = x^2 + 1  ::  1 + x^2
[4, +\infty)  ::  x \geq 4
x < 4  ::  \left(-\infty, 4\right)
(1, 4]  ::  1 < t \le 4
1 < x < 4  ::  x > 1 \text{ and } x < 4
(-\infty, 1) \cup [3, \infty)  ::  x \ge 3 \text{ or } x < 1
(-\infty, 2) \cup (2, \infty)  ::  x \neq 2
x \in [0, \sqrt{2}]  ::  \{x \mid 0 \le x \le \sqrt{2}\}
a + b > 1  ::  1 < b + a
1, -2  ::  x = -2 \text{ or } x = 1
\{1, 2\}  ::  2, 1
1 \pm \sqrt{2}  ::  1 - \sqrt{2}, 1 + \sqrt{2}
(3, 1)  ::  y = 1, x = 3
(100,200)  ::  (100, 200.0)
(1,2),(3,4)  ::  (3, 4), (1, 2)
\begin{pmatrix} 1/2 & 0 \\ 0 & 1 \end{pmatrix}  ::  \begin{bmatrix}0.5&0\\0&1\end{bmatrix}
\begin{pmatrix} 1 \\ -2 \end{pmatrix}  ::  (1, -2)
2:3  ::  \frac{2}{3}
\text{(C)}  ::  c
\text{Tuesday}  ::  tuesday
110_2  ::  110_{2}
\emptyset  ::  \varnothing
\infty  ::  +\infty
""")
UNEQUAL = parse_table(r"""
0.00000003  ::  0.00000004
0  ::  10^{-40}
\frac{1}{3^{50}}  ::  \frac{1}{3^{51}}
e^{-200}  ::  e^{-201}
10^{-30}x  ::  2 \cdot 10^{-30}x
1  ::  0.99999999999999999999
100000000000000000001  ::  1e20
\frac{1}{3}  ::  0.33
\frac{1}{3}  ::  \frac{333333}{1000000}
\frac{2}{3}  ::  0.666666
\frac{1}{2^{20}}  ::  9.53674e-7
3.141593  ::  \frac{355}{113}
0.002  ::  2e - 3
0.35  ::  3.5\%
5  ::  2(3)
3  ::  3ab
2  ::  2t
5  ::  5 \text{ million}
5 \text{ cm}  ::  5 \text{ m}
\$5  ::  5 cents
5  ::  5 \text{ or } 6 \text{ cm}
5  ::  5 \text{ or more}
5  ::  \text{maybe } 5
0  ::  \text{not } 0
5  ::  \pm 5
1  ::  9 = 1
3  ::  2x = 6
x = 3  ::  y = 3
x = 3  ::  2x = 6
[3, \infty)  ::  2x \ge 6
[3, \infty)  ::  x > 3
x > 3  ::  x < 3
x > 3  ::  x > 3 \text{ or } x > 5
x > 5  ::  x > 3, x > 5
a + b > 1  ::  a + b < 1
x^2 + y^2 = 1  ::  0 = 0
(1, 2)  ::  (2, 1)
(1, 2)  ::  \{1, 2\}
(1, 2)  ::  [1, 2]
(2, 2)  ::  \emptyset
1, 2  ::  1, 2, 3
|x|  ::  x
R  ::  r
\frac{1}{0}  ::  \frac{2}{0}
""")
UNDECIDED = parse_table(r"""
7  ::  \text{seven}
5  ::  5 \text{ thirds}
5  ::  2 3
110_2  ::  110_3
0.5  ::  0.5\%
4:30  ::  2:15
\ln 6  ::  \ln 2 \cdot 3
\frac{1}{2x}  ::  1/2x
ABC  ::  ACB
1 \text{ m}  ::  100 \text{ cm}
""")


@pytest.mark.parametrize(("pairs", "expected"), [(EQUAL, True), (UNEQUAL, False), (UNDECIDED, None)])
def test_compare_returns_the_expected_outcome(checker, pairs, expected):
    outcomes = {pair: checker.compare(*pair) for pair in pairs}
    assert {pair: outcome for pair, outcome in outcomes.items() if outcome is not expected} == {}


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (r"So $\boxed{\frac{1}{2}}$. Wait, let me check: yes, that is correct.", r"\frac{1}{2}"),
        (r"\boxed{3}, no, \boxed{4}", "4"),
        (r"\boxed{3}. That is wrong. It is \boxed{4}.", "4"),
        (r"\boxed{4} \boxed{4}", "4"),
        (r"$\boxed{3}$ or $\boxed{4}$", "3, 4"),
        (r"x = \boxed{3} and y = \boxed{3}", "3"),
        ("\\boxed{4}\n\nThe answer is 4 apples.", "4"),
        ("\\boxed{4}\n\nQuestion: 2 + 3?\n\nAnswer: 5", "4"),
        (r"<think>\boxed{3}</think>\boxed{4}", "4"),
        (r"\boxed{3}</think>The answer is 4.", "4"),
        ("2 + 2\n**Final answer:** 4", "4"),
        ("2 + 2\n#### 4", "4"),
        ("<answer>\n4\n</answer>", "4"),
        (r"\frac{8}{2}", r"\frac{8}{2}"),
        (r"<think>\boxed{4}", None),
        (r"<think>\boxed{4}</think>I do not know.", None),
        (r"\boxed{4}</think><think>\boxed{4}", None),
        (r"\boxed{4}. The result is \boxed{", None),
        (r"\boxed{4}. The result is \boxed", None),
        (r"\boxed{4}. Checking again, that is clearly wrong.", None),
        (r"Maybe \boxed{4}? Let me see.", None),
        (r"$\boxed{4}$ is not the answer.", None),
        (r"\boxed{4} or 5", None),
        (r"\boxed{4}. The answer is 5.", None),
        (r"\boxed{4}. Actually, it is 5.", None),
        (r"The answer is not $\boxed{4}$.", None),
        (r"\boxed{}", None),
        ("\\boxed{4" + " " * MAX_ANSWER_CHARACTERS + "+ 1}", None),
        ("I gave up after step 4", None),
        ("The answer is 4. No, I made a mistake.", None),
        ("The answer is 4.\nBut I doubt it.", None),
    ],
)
def test_extract_answer(response, expected):
    assert extract_answer(response) == expected


def test_full_width_digits_and_no_break_spaces(checker):
    assert checker.compare("\uff12.\uff15", "5/2")
    assert checker.compare("1\u00a0250", "1250")


def test_a_truncated_response_needs_a_box():
    responses = ["The answer is 4", "4", r"\boxed{4}. Next we", r"\boxed{4}. Hmm, but if"]
    assert [extract_answer(response, truncated=True) for response in responses] == [None, None, "4", None]


def test_a_reference_solution_gives_its_answer():
    assert list(map(extract_reference, [r"So $\boxed{4}$.", "2 + 2 = 4\n#### 4", " 4 "])) == ["4"] * 3


def test_plain_numbers_need_no_worker_and_no_sympy():
    program = r"""
import subprocess, sys
from reward_fns.maths import MathsChecker
subprocess.Popen = None
answers = ["1,500", r"\$1500.00", r"1.5 \times 10^3", r"\frac{3000}{2}", "1500 km", "1500.0000001"]
print([MathsChecker().compare("1.5e3", answer) for answer in answers], "sympy" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.strip() == "[True, True, True, True, True, False] False", result.stderr


def test_an_answer_is_never_executed(checker, tmp_path):
    call = f"open({str(tmp_path / 'executed')!r}, 'w')"
    for answer in (call, f"x_{{{call}}}", f"\\text{{{call}}} + 1", f"\\variable{{{call}}}", f"({call}, 1)"):
        assert not checker.compare("x + 1", answer)
    assert not list(tmp_path.iterdir())


def test_the_timeout_works_off_the_main_thread_and_the_checker_recovers():
    checker = MathsChecker(timeout_seconds=0.5)
    with ThreadPoolExecutor(3) as pool:
        outcomes = list(pool.map(lambda answer: checker.compare("7", answer), ["9^{9^{9^{9}}}", "3+4", "3+5"]))
    checker.close()
    assert outcomes == [None, True, False]


@pytest.mark.parametrize("generator", GENERATORS)
def test_every_grade_matches_the_oracle(checker, generator):
    random = Random(0)
    for _ in range(REFERENCE_COUNT):
        reference, cases = generate_cases(random, generator)
        for response, expected in cases:
            answer = extract_answer(response)
            # Undecided fails too: a judge model could accept it.
            assert (answer is not None and checker.compare(reference, answer)) is expected, (reference, response)
