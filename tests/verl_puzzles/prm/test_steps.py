import pytest

from verl_puzzles.prm.options import Split, find_step_starts
from verl_puzzles.prm.prompts import BLOCK_CHARACTERS, NO_SOLUTION, extract_reasoning, extract_solution, split_blocks
from verl_puzzles.prm.rollouts import count_prefix_tokens


@pytest.mark.parametrize(
    ("text", "split", "steps"),
    [
        ("a\nb\n\nc", Split.PARAGRAPHS, ["a\nb\n\n", "c"]),
        ("a\nb\n\nc", Split.LINES, ["a\n", "b\n\n", "c"]),
        ("\n\na\r\n \r\n\n  b\n\n \n", Split.PARAGRAPHS, ["\n\na\r\n \r\n\n", "  b\n\n \n"]),
        ("a\n\n7", Split.LINES, ["a\n\n", "7"]),
        ("", Split.LINES, [""]),
        (" \n\n", Split.LINES, [" \n\n"]),
    ],
)
def test_steps(text, split, steps):
    starts = find_step_starts(text, split)
    assert [text[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)] == steps


def test_a_prefix_is_cut_in_the_sampled_tokens(tokenizer):
    token_ids = tokenizer("π=3\né\nend<|endoftext|>")["input_ids"]
    cuts = [count_prefix_tokens(token_ids, start, tokenizer) for start in find_step_starts("π=3\né\nend", Split.LINES)]
    assert cuts == [(0, 0), (5, 4), (8, 6)]


def test_reasoning_and_solution_extraction():
    with_reasoning = "<think>\nhm\n\nso\n</think>\n\nFirst.\n\nIt is 4."
    assert (extract_reasoning(with_reasoning), extract_solution(with_reasoning, Split.PARAGRAPHS)) == (
        "hm\n\nso",
        "First.\n\nIt is 4.",
    )
    plain = "First.\n\nIt is 4.\n"
    assert (extract_reasoning(plain), extract_solution(plain, Split.PARAGRAPHS)) == ("First.\n\nIt is 4.", "It is 4.")
    unfinished = "<think>First.\n\nIt is 4."
    assert (extract_reasoning(unfinished), extract_solution(unfinished, Split.PARAGRAPHS)) == (
        "First.\n\nIt is 4.",
        NO_SOLUTION,
    )


def test_blocks_contain_complete_steps_and_all_the_text():
    steps = ["a" * 900, "b" * 900, "c" * 900, "d" * (BLOCK_CHARACTERS + 5)]
    blocks = split_blocks("\n\n".join(steps), Split.PARAGRAPHS)
    assert blocks == [f"{steps[0]}\n\n{steps[1]}", steps[2], "d" * BLOCK_CHARACTERS, "d" * 5]
