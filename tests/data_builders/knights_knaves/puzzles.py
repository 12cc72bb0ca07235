"""Brute-force relabeling and comparison of puzzles, and rows in external formats."""

import json
from itertools import permutations

import pyarrow as pa
import pyarrow.parquet as pq

CLAIMS = ("telling-truth", "lying")
COMMUTATIVE = ("and", "or", "<=>")


def rewrite_puzzle(statements, new_label, arrange):
    def rewrite(statement):
        head, *operands = statement
        if head in CLAIMS:
            return head, new_label[operands[0]]
        operands = [rewrite(operand) for operand in operands]
        return head, *(arrange(operands) if head in COMMUTATIVE else operands)

    by_label = {new_label[person]: rewrite(statement) for person, statement in enumerate(statements)}
    return tuple(by_label[label] for label in range(len(statements)))


def shuffle_puzzle(statements, rng):
    people = rng.sample(range(len(statements)), len(statements))
    return rewrite_puzzle(statements, people, lambda operands: rng.sample(operands, len(operands)))


def compute_brute_force_form(statements):
    return min(rewrite_puzzle(statements, labels, sorted) for labels in permutations(range(len(statements))))


def create_logic_rl_row(**changes):
    statements = "(('not', ('telling-truth', 1)), ('and', ('lying', 0), ('telling-truth', 2)), ('lying', 1))"
    listed = "(1) Ada is a knight\n(2) Ben is a knave\n(3) Cy is a knight"
    quiz = (
        "Knights tell the truth and knaves lie. Ada says that Ben is not a knight. Ben says that Ada is a knave and "
        "Cy is a knight. Cy says that Ben is a knave. So who is a knight and who is a knave?"
    )
    return {
        "quiz": quiz,
        "names": ["Ada", "Ben", "Cy"],
        "knight_knave": {"knight": "knight", "knave": "knave", "a_knight": "a knight", "a_knave": "a knave"},
        "solution": [True, False, True],
        "solution_text": "Ada is a knight, Ben is a knave, and Cy is a knight.",
        "statements": statements,
        "data_source": "kk_logic",
        "prompt": [{"role": "user", "content": f"<|im_start|>user\n{quiz}\n<|im_end|>\n<|im_start|>assistant\n"}],
        "reward_model": {"style": "rule", "ground_truth": {"solution_text_format": listed, "statements": statements}},
        "extra_info": {"index": 0, "split": "test"},
    } | changes


def write_statements_only(path, puzzles):
    rows = [{"reward_model": {"ground_truth": json.dumps({"statements": statements})}} for statements in puzzles]
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path
