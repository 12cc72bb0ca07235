"""`prm few-shot`: prompts for two-person Knights and Knaves that a very small model answers in a few lines."""

import re
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from data_builders import rows
from data_builders.errors import UserError
from verl_puzzles.prm.store import OVERWRITE_HINT

# One example for each assignment, so that the untrained model samples all four.
EXAMPLES = (
    ('Ann says, "Bob is a knave". Bob says, "Ann and I are both knights".', {"Ann": "a knight", "Bob": "a knave"}),
    ('Tom says, "Eva and I are both knaves". Eva says, "Tom is a knave".', {"Tom": "a knave", "Eva": "a knight"}),
    ('Sam says, "Joe is a knight". Joe says, "I am a knight and a knave".', {"Sam": "a knave", "Joe": "a knave"}),
    ('Kim says, "Max is a knight". Max says, "I am a knight or a knave".', {"Kim": "a knight", "Max": "a knight"}),
)
_STATEMENTS = re.compile(r"You meet 2 inhabitants: [^.]+\. (.+) So who is ", re.DOTALL)


def create_few_shot_prompt(statements: str, names: list[str], truth_teller: str, liar: str) -> rows.Messages:
    """The prompt for `statements` by `names`. EXAMPLES are separate turns, which the value model never sees."""
    turns = []
    for example, roles in EXAMPLES:
        claims = [f"{name} is {role}" for name, role in roles.items()]
        answer = "".join(f"{claim}.\n" for claim in claims) + f"\\boxed{{{', and '.join(claims)}}}\n\n"
        turns += [
            _create_question(example, list(roles), "a knight", "a knave"),
            {"role": "assistant", "content": answer},
        ]
    return [*turns, _create_question(statements, names, truth_teller, liar)]


def _create_question(statements: str, names: list[str], truth_teller: str, liar: str) -> dict[str, str]:
    question = f"Who is {truth_teller} and who is {liar}: {', '.join(names)}?"
    return {"role": "user", "content": f"Puzzle: {statements}\n{question}\n"}


def write_few_shot(source: Path, out: Path, *, overwrite: bool = False) -> None:
    """Write `source` to `out` with few-shot prompts. An equal `out` keeps its bytes, which key its rollouts."""
    prompts = []
    for row_number, row in enumerate(rows.iter_rows(source), start=1):
        match, terms = _STATEMENTS.search(str(row.truth.get("question"))), row.truth.get("knight_knave_terms") or {}
        if not (match and {"a_knight", "a_knave"} <= set(terms)):
            raise UserError(f"{source}, row {row_number}, is not a puzzle of `data knights-knaves --n-people 2`.")
        prompts.append(create_few_shot_prompt(match[1], row.truth["names"], terms["a_knight"], terms["a_knave"]))
    with rows.open_parquet(source) as file:
        table = file.read()
    column = pa.array(prompts, rows.PROMPT_TYPE)
    table = table.set_column(table.column_names.index("prompt"), "prompt", column)
    if out.exists() and _has_rows(out, table):
        return
    if out.exists() and not overwrite:
        raise UserError(f"{out} exists already, with other content. {OVERWRITE_HINT}")
    rows.write_table(out, table)


def _has_rows(path: Path, table: pa.Table) -> bool:
    with suppress(UserError), rows.open_parquet(path) as file:
        return bool(file.read().equals(table))
    return False
