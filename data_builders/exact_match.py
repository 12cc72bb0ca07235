"""The task `exact_match`: its importer and its `Task`."""

import json
import math
import re
from collections.abc import Hashable
from decimal import Decimal
from typing import Any, override

from data_builders.literals import parse_literal
from data_builders.questions import ANSWER_TAG_INSTRUCTION, Messages, Question, QuestionImporter, QuestionTask, Record
from data_builders.task import Truth
from reward_fns.exact_match import TASK_SPEC, compute_score, read_answers

_SERIALIZED_ANSWERS = re.compile(r"""\[\s*["']|\{"id": "\w+", "answer": """)  # a list of texts, or our ground truth


class ExactMatchImporter(QuestionImporter):
    FIELDS = (*QuestionImporter.FIELDS, "answer_list")
    REQUIREMENT = "--task exact_match needs a `prompt`, `question` or `problem`, and an `answer`"
    INSTRUCTION = ANSWER_TAG_INSTRUCTION

    @override
    def read_answer(self, record: Record) -> list[str]:
        value = super().read_answer(record)
        if isinstance(value, str) and _SERIALIZED_ANSWERS.match(value):
            value = parse_literal("answer", value)
        if isinstance(value, dict) and "answer" in value:
            value = value["answer"]
        elif (
            isinstance(value, list)
            and len(value) > 1
            and "answers" not in record
            and record.get("answer_list") != "any"
        ):
            raise ValueError(
                f"the answer is the list {value!r:.60}. Add `--constant answer_list=any` if each item alone is "
                "correct, or else write the answer as one text"
            )
        answers = [_format_answer(item) for item in (value if isinstance(value, list) else [value])]
        for answer in answers:
            if not compute_score("", f"<answer>{answer}</answer>", answers)["acc"]:
                raise ValueError(f"no response can give the answer {answer!r:.60}. Remove its tags or unclosed box")
        return answers

    @override
    def encode_ground_truth(self, question: Question) -> str:
        answer = question.answer[0] if len(question.answer) == 1 else question.answer
        return json.dumps({"id": question.id, "answer": answer})


def _format_answer(value: Any) -> str:
    if isinstance(value, float) and math.isfinite(value):
        return repr(value).removesuffix(".0")  # pandas saves a column of integers with a missing value as floats
    if isinstance(value, str | int | Decimal) and (text := str(value).strip()):
        return text
    raise ValueError(f"the answer is {value!r:.60}. Give text or a number; --column answer=COLUMN.KEY reads a struct")


class ExactMatchTask(QuestionTask):
    @override
    def get_reference_completion(self, truth: Truth) -> str:
        return f"<answer>{read_answers(truth.get('value', truth))[0]}</answer>"

    @override
    def get_prompt_leak_key(self, prompt: Messages) -> Hashable:
        texts = [message["content"] for message in prompt if message["role"] != "system"]
        return " ".join(" ".join(map(self.get_importer().strip_instruction, texts)).casefold().split())

    @override
    def get_importer(self) -> ExactMatchImporter:
        return ExactMatchImporter(TASK_SPEC.data_source_prefix)

    @override
    def is_detected(self, record: Record) -> bool:
        return False  # a prompt and an answer fit any task


TASK = ExactMatchTask()
