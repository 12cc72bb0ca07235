"""The task `math`: its importer for the GSM8K, MATH, AIME, Polaris and verl layouts, and its `Task`."""

import json
import re
import unicodedata
from collections.abc import Hashable
from functools import partial
from typing import Any, override

from data_builders.literals import CsvRecord, parse_literal
from data_builders.questions import Messages, Question, QuestionImporter, QuestionTask, Record
from data_builders.task import Truth
from reward_fns import find_task_spec
from reward_fns.maths_task import TASK_SPEC

MATH_INSTRUCTION = "\nPlease reason step by step, and put your final answer within \\boxed{}."

# Ours, and those of verl's GSM8K, MATH and DAPO files.
_INSTRUCTIONS = re.compile(
    r"Please reason step by step, and put your final answer within \\boxed\{\}\.?"
    r"|Let's think step by step and output the final answer (?:after \"####\"|within \\boxed\{\})\.?"
    r"|Solve the following math problem step by step\. The last line of your response should be of the form Answer: "
    r"\$Answer \(without quotes\) where \$Answer is the answer to the problem\."
    r"|Remember to put your answer on its own line after \"Answer:\"\."
)
# Format instructions of any dataset, in lower case. Broad enough for leak keys, but not for editing a prompt.
_ANY_INSTRUCTION = re.compile(
    r"(?:please reason|let's think) step by step[^\n]{0,200}|solve the following math problem[^\n:]{0,200}?\.(?=\s)"
    r"|(?:the last line of your response|remember to put your answer)[^\n]{0,200}"
    r"|(?:put|output|return) (?:your|the) final answer[^\n]{0,200}"
)
_FORMATTING = re.compile(r"\\(?:left|right|displaystyle)(?![a-z])|\\[,;! ()\[\]]|(?<=\\)[dt](?=frac)|[\s$]")
# A decimal comma, or a negative number in accounting format.
SPREADSHEET_NUMBER = re.compile(r"-?(?![1-9]\d{0,2}(?:,\d{3})+$)[\d.\s]*\d,\d+|\(\d[\d.]*\)|\d[\d.]*-")
# For each column, content that only a math file has: GSM8K, MATH, Polaris and two AIME layouts.
_SIGNATURES = {
    "answer": r"(?m)^#### *-?\d",
    "solution": r"\\boxed",
    "difficulty": r"^[0-8]/8$",
    "id": r"^\d{4}-II?-\d+$",
    "url": r"_AIME_",
}


def read_references(ground_truth: Any, answer_list: str | None = None) -> list[str]:
    """As `parse_references` for `ground_truth` and `answer_list`, and also for Python literals in table cells."""
    from reward_fns.maths.references import parse_references

    return parse_references(ground_truth, answer_list, partial(parse_literal, "ground_truth"))


def normalize_problem(statement: str) -> str:
    """Return `statement` without format instructions, case, spacing and LaTeX layout, as the leak key of a problem."""
    text = unicodedata.normalize("NFC", statement.casefold())
    problem = _FORMATTING.sub("", _ANY_INSTRUCTION.sub("", text)).rstrip(".?")
    return re.sub(r"\{(\w)\}", r"\1", problem) or text  # \frac{1}{2} is \frac12


class MathImporter(QuestionImporter):
    FIELDS = (*QuestionImporter.FIELDS, "answer_list")
    REQUIREMENT = "--task math needs a `problem` or `question`, and an `answer` or a `solution` with a box"
    ANSWER_COLUMNS = ("answer", "final_answer", "ground_truth", "target")
    INSTRUCTION = MATH_INSTRUCTION
    ABILITY = "math"

    @override
    def is_puzzle(self, record: Record) -> bool:
        return super().is_puzzle({"answer": None, **record} if "solution" in record else record)

    @override
    def read_answer(self, record: Record) -> list[str]:
        columns = (*self.ANSWER_COLUMNS, "reward_model")
        if record.get("solution") and all(record.get(name) in (None, "") for name in columns):
            value = record["solution"]
            if not re.search(r"\\boxed|####", str(value)):
                raise ValueError("`solution` has no \\boxed{}. If it is only the answer, add --column answer=solution")
        else:
            value = super().read_answer(record)
        if isinstance(record, CsvRecord) and SPREADSHEET_NUMBER.fullmatch(value):
            raise ValueError(f"the answer {value!r:.40} is ambiguous. Write a number as -2.5, and a list as `2, 5`")
        if isinstance(value, str):  # MATH has a few boxes without braces
            value = re.sub(r"\\boxed +([^\s${]+)(?=\s*\$)", r"\\boxed{\1}", value)
        references = read_references(value, record.get("answer_list"))
        if any("\\boxed" in reference for reference in references):
            raise ValueError("the answer's last \\boxed has no balanced braces. Write it as \\boxed{...}")
        return references

    @override
    def strip_instruction(self, text: str) -> str:
        return _INSTRUCTIONS.sub("", super().strip_instruction(text)).strip()

    @override
    def encode_ground_truth(self, question: Question) -> str:
        answers = question.answer
        fields = {"answer": answers[0]} if len(answers) == 1 else {"answer": answers, "answer_list": "any"}
        return json.dumps({"id": question.id, **fields})


class MathTask(QuestionTask):
    @override
    def get_reference_completion(self, truth: Truth) -> str | None:
        # A file that was not imported may ask for another format, which its own reward function then requires.
        return f"\\boxed{{{read_references(truth)[0]}}}" if "id" in truth else None

    @override
    def get_prompt_leak_key(self, prompt: Messages) -> Hashable:
        message = next((message for message in reversed(prompt) if message["role"] == "user"), prompt[-1])
        return normalize_problem(self.get_importer().strip_instruction(message["content"]))

    @override
    def get_importer(self) -> MathImporter:
        return MathImporter(TASK_SPEC.data_source_prefix)

    @override
    def is_detected(self, record: Record) -> bool:
        return find_task_spec(record.get("data_source", "")) is TASK_SPEC or any(
            re.search(pattern, str(record.get(column))) for column, pattern in _SIGNATURES.items()
        )


TASK = MathTask()
