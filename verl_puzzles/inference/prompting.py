"""A model's tokenizer and context length, loaded before the engine starts so that invalid prompts fail early."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from data_builders.errors import UserError
from data_builders.rows import Messages
from verl_puzzles.core.environment import get_model_environment
from verl_puzzles.core.generation_config import PROMPT_PLACEHOLDER, GenerationConfig
from verl_puzzles.core.models import BaseModel


@dataclass(frozen=True)
class PromptTokenizer:
    generation: GenerationConfig
    tokenizer: Any
    context_length: int | None
    model_revision: str | None  # the commit of a hub model
    rendered_template: str  # `PROMPT_PLACEHOLDER` in the chat template

    @classmethod
    def load(cls, generation: GenerationConfig) -> "PromptTokenizer":
        """Return the tokenizer for `generation`. Raises UserError if the model or its chat template is unusable."""
        os.environ.update(get_model_environment())
        model = BaseModel.fetch(generation.model)
        if not (generation.chat_template or model.tokenizer.chat_template):
            raise UserError(f"{generation.model} has no chat template. Add --raw to give it the prompts as plain text.")
        try:
            (rendered,) = generation.render(model.tokenizer, [[{"role": "user", "content": PROMPT_PLACEHOLDER}]])
        except TemplateError as error:
            raise UserError(f"The chat template fails: {error}. Fix it, or add --raw.") from error
        revision = None if Path(generation.model).is_dir() else model.identity
        return cls(generation, model.tokenizer, model.context_length, revision, rendered)

    def tokenize_prompts(self, messages: Mapping[str, Messages], path: Path) -> dict[str, list[int]]:
        """Return the token ids of `messages`, by problem id. Raises UserError, naming `path`, instead of truncating."""
        try:
            token_ids = self.generation.tokenize(self.tokenizer, list(messages.values()))
        except TemplateError as error:
            raise UserError(f"The chat template rejects a prompt of {path}: {error}. Add --raw.") from error
        prompts = dict(zip(messages, token_ids, strict=True))
        for id, prompt in prompts.items():
            if not prompt or self.get_token_budget(prompt) < 1:
                raise UserError(
                    f"The prompt of {id!r} in {path} has {len(prompt)} tokens, and {self.generation.model} takes "
                    f"between 1 and {self.context_length} with the response. Choose another model or file."
                )
        return prompts

    def get_token_budget(self, prompt: list[int]) -> int:
        """Return the maximum response length after `prompt`: the configured limit, or the remaining context."""
        limit = self.generation.max_response_tokens
        return limit if self.context_length is None else min(limit, self.context_length - len(prompt))
