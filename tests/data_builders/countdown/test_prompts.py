import re

import pytest

from data_builders.countdown.prompts import EXAMPLES
from data_builders.countdown.puzzle import Puzzle
from data_builders.countdown.table import create_table
from data_builders.task import PromptStyle
from reward_fns import compute_score

PUZZLE = Puzzle((8, 3, 14), 19)


@pytest.mark.parametrize(("style", "ending"), [("plain", "\nSolution:"), ("few_shot", "\nMake 19 from 14, 8, 3:")])
def test_a_raw_prompt_is_one_message_that_ends_where_the_model_starts(style, ending):
    (message,) = create_table([PUZZLE], split="x", prompt_style=style)["prompt"][0].as_py()
    assert message["role"] == "user"
    assert message["content"].endswith(ending)


def test_every_example_is_correct_and_outside_the_hash_splits():
    for line in EXAMPLES.splitlines():
        target, *numbers = map(int, re.findall(r"\d+", line.partition(":")[0]))
        assert compute_score("countdown", line, {"numbers": numbers, "target": target})["acc"] == 1.0
        assert max(numbers) > 50


@pytest.mark.parametrize("style", PromptStyle)
def test_the_card_gives_a_chat_template_only_for_raw_prompts(run_cli, tmp_path, style):
    assert run_cli("data", "generate", "--out", tmp_path, "--count", 3, "--prompt-style", style)[0] == 0
    assert ("custom_chat_template" in (tmp_path / "README.md").read_text()) == (style != "chat")
