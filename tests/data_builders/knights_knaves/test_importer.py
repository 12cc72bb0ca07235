import json

import pytest

from data_builders.errors import UserError
from data_builders.knights_knaves.cells import Cell
from data_builders.knights_knaves.generator import create_record, generate_puzzle, import_library_module
from data_builders.knights_knaves.importer import count_unsolvable, create_table, is_puzzle, read_puzzle
from data_builders.knights_knaves.table import create_record_table
from data_builders.knights_knaves.task import TASK
from reward_fns import compute_score
from tests.data_builders.knights_knaves.puzzles import create_logic_rl_row


def import_record(record):
    [row] = create_table([read_puzzle(record)], split="test").to_pylist()
    return row, json.loads(row["reward_model"]["ground_truth"])


def test_is_puzzle_accepts_only_rows_with_statements():
    assert is_puzzle(create_logic_rl_row())
    assert is_puzzle({"statements": ""})
    assert is_puzzle({"reward_model": {"ground_truth": '{"statements": []}'}})
    assert not is_puzzle({"reward_model": {"ground_truth": {"numbers": [1, 2], "target": 3}}})
    assert not is_puzzle({"reward_model": {"ground_truth": "not JSON"}})
    assert not is_puzzle({"ground_truth": "72"})


def test_a_logic_rl_row_keeps_its_wording_and_loses_its_chat_markup():
    record = create_logic_rl_row()
    row, truth = import_record(record)
    assert row["prompt"][0]["content"] == (
        f'{record["quiz"]} (Format your answer like: "Ada is a knight/knave, Ben is a knight/knave, and Cy is a '
        'knight/knave")\nPlease reason step by step, and put your final answer within \\boxed{{}}.'
    )
    assert truth["answer"] == record["solution_text"]
    assert truth["difficulty"] == {"n_people": 3, "depth_constraint": 2, "width_constraint": 2}
    assert compute_score(row["data_source"], TASK.get_reference_completion(truth), truth)["acc"] == 1


def test_a_csv_rows_text_cells_give_the_same_row():
    record = create_logic_rl_row()
    cells = {name: str(record[name]) for name in ("quiz", "knight_knave", "statements", "solution_text")}
    cells |= {"names": "['Ada' 'Ben' 'Cy']", "solution": "[ True False  True]"}  # how pandas writes arrays
    assert import_record(cells) == import_record(record)


def test_our_own_rows_come_back_unchanged():
    table = create_record_table(
        [create_record(generate_puzzle(Cell(10, 4, 3), 9, index)) for index in range(30)], "train"
    )
    assert create_table([read_puzzle(row) for row in table.to_pylist()], split="train") == table
    assert count_unsolvable(table) == 0


def test_a_saved_reasoning_gym_item_is_the_puzzle_that_we_would_draw():
    stock, cell = import_library_module(), Cell(4, 3, 3)
    item = json.loads(json.dumps(stock.KnightsKnavesDataset(stock.KnightsKnavesConfig(*cell, seed=9))[2]))
    assert is_puzzle(item)
    assert create_record(read_puzzle(item)).ground_truth == create_record(generate_puzzle(cell, 9, 2)).ground_truth


def test_the_format_hint_is_the_one_that_reasoning_gym_writes():
    puzzle = generate_puzzle(Cell(4, 3, 3), 0, 0)
    bare = puzzle.question.partition(" (Format")[0]
    record = {"statements": puzzle.statements, "quiz": bare, "names": puzzle.names, "knight_knave": puzzle.terms}
    assert (read_puzzle(record).question, read_puzzle(record).answer) == (puzzle.question, puzzle.answer)


def test_statements_alone_are_worded_the_same_way_every_time():
    record = {"statements": create_logic_rl_row()["statements"]}
    row, truth = import_record(record)
    assert import_record(record) == (row, truth)
    assert (truth["id"], truth["solution"]) == (import_record(create_logic_rl_row())[1]["id"], [True, False, True])
    assert all(name in row["prompt"][0]["content"] for name in truth["names"])


@pytest.mark.parametrize("statements", ["(('telling-truth', 1), ('telling-truth', 0))", "(('lying', 0), ('lying', 0))"])
def test_a_row_without_exactly_one_solution_is_refused_whatever_answer_it_states(statements):
    with pytest.raises(ValueError, match="exactly one solution"):
        read_puzzle({"statements": statements, "solution": [True, True]})


CORRECT, INCORRECT = "Ada is a knight, Ben is a knave, Cy is a knight", "Ada is a knave, Ben is a knave, Cy is a knave"


@pytest.mark.parametrize(
    "answer", ["Suppose that Ada lies.", "<think>Suppose", f"Suppose.</think>\n<answer>{INCORRECT}</answer>", CORRECT]
)
def test_a_response_in_the_answer_column_does_not_override_a_stated_solution(answer):
    assert import_record(create_logic_rl_row(answer=answer)) == import_record(create_logic_rl_row())


def test_the_answer_column_is_checked_where_it_is_the_only_label():
    record = {name: create_logic_rl_row()[name] for name in ("quiz", "names", "statements")}
    assert import_record(record | {"answer": f"{INCORRECT}?</think> <answer> {CORRECT} </answer>"}) == import_record(
        record
    )
    with pytest.raises(ValueError, match="`answer` is not the solution"):
        read_puzzle(record | {"answer": f"{CORRECT}?</think> <answer> {INCORRECT} </answer>"})


@pytest.mark.parametrize("column", ["metadata", "extra_info"])
def test_a_struct_stored_as_text_is_read(column):
    record = {"statements": create_logic_rl_row()["statements"]}
    assert import_record({column: json.dumps(record)}) == import_record(record)


def test_statements_are_never_executed(tmp_path):
    marker = tmp_path / "ran"
    with pytest.raises(ValueError, match="plain Python literal"):
        read_puzzle({"statements": f"open({str(marker)!r}, 'w')"})
    assert not marker.exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"solution": [True, True, True]}, "`solution` is not the solution"),
        ({"solution": [True]}, "`solution` does not give each"),
        ({"solution_text": "Ada is a knave, Ben is a knave, and Cy is a knight."}, "`solution_text` is not the"),
        ({"solution_text": "Ada is a knight."}, "`solution_text` does not give each"),
        ({"answer": INCORRECT}, "`answer` is not the solution"),
        ({"names": ["Ada", "Ben"]}, "3 statements but 2"),
        ({"names": ["Ada", "Ben", "Zed"]}, "never mentions 'Zed'"),
        ({"names": ["Ada", "Ben", "Ben"]}, "distinct words"),
        ({"knight_knave": {"knight": "knight"}}, "`knight_knave` must give"),
    ],
)
def test_a_row_that_disagrees_with_itself_is_refused(changes, cause):
    with pytest.raises(ValueError, match=cause):
        read_puzzle(create_logic_rl_row(**changes))


@pytest.mark.parametrize(
    ("statements", "cause"),
    [
        ("", "no `statements`"),
        ("[]", "one statement per person"),
        ("[['xor', ['lying', 0]]]", "must start with"),
        ("[['lying', 1]]", "from 0 to 0"),
        ("[['lying', True], ['lying', 0]]", "must name one person"),
        ("[['->', ['lying', 0]]]", "takes 2 operands"),
        ("[['and', ['lying', 0]]]", "2 or more"),
        ([["lying", 0]] * 21, "limit is 20"),
        ("[" + "['not', " * 40 + "['lying', 0]" + "]" * 41, "nested more than"),
        ("[" * 100_000, "neither JSON"),
        ("(" + "1," * 200_000 + ")", "the limit is 250,000"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_invalid_statements_name_their_cause(statements, cause):
    with pytest.raises(ValueError, match=cause):
        read_puzzle({"statements": statements})


def test_other_prompt_styles_are_refused():
    with pytest.raises(UserError, match="one prompt"):
        create_table([], split="test", prompt_style="plain")
