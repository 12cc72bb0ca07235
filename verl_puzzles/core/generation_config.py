"""How a model is prompted, stopped and scored. Training records it and evaluation repeats it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

DEFAULT_REWARD_PATH, DEFAULT_REWARD_NAME = "pkg://reward_fns", "compute_score"
DEFAULT_MAX_TOKENS = 1024
PROMPT_PLACEHOLDER = "{prompt}"  # the last user message, in `prompt_template` and `rendered_template`


@dataclass(frozen=True)
class GenerationConfig:
    model: str  # a hub name or an absolute directory path
    max_response_tokens: int
    chat_template: str | None = None  # None: the tokenizer's own
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    stop: list[str] = field(default_factory=list)  # generation ends after one of these, which stays in the response
    reward_options: dict[str, Any] = field(default_factory=dict)  # the reward function's keyword arguments
    dtype: str = "auto"
    engine_options: dict[str, Any] = field(default_factory=dict)  # further arguments for vLLM's engine
    reward_path: str = DEFAULT_REWARD_PATH  # an absolute file path or pkg://MODULE
    reward_name: str = DEFAULT_REWARD_NAME
    reward_sha256: str | None = None  # `hash_reward(reward_path)` at training time; None if built in or not recorded
    system_prompt: str | None = None  # replaces the rows' system message, or adds one
    prompt_template: str | None = None  # literal text around `PROMPT_PLACEHOLDER`; other braces are plain text

    def format_messages(self, messages: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
        """Return a copy of `messages` with `system_prompt` and `prompt_template` applied."""
        formatted = [dict(message) for message in messages]
        if self.prompt_template is not None:
            for message in [message for message in formatted if message["role"] == "user"][-1:]:
                message["content"] = self.prompt_template.replace(PROMPT_PLACEHOLDER, message["content"])
        if self.system_prompt is None:
            return formatted
        system_message = {"role": "system", "content": self.system_prompt}
        return [system_message, *(message for message in formatted if message["role"] != "system")]

    def render(self, tokenizer: Any, prompts: Sequence[Sequence[Mapping[str, str]]]) -> list[str]:
        """Return each of `prompts` as the text that the model continues, rendered by `tokenizer`."""
        texts: list[str] = tokenizer.apply_chat_template(
            [self.format_messages(messages) for messages in prompts],
            chat_template=self.chat_template,
            add_generation_prompt=True,
            tokenize=False,
            **self.chat_template_kwargs,
        )
        return texts

    def tokenize(self, tokenizer: Any, prompts: Sequence[Sequence[Mapping[str, str]]]) -> list[list[int]]:
        """Return the token ids of each of `prompts`, rendered and encoded by `tokenizer`."""
        token_ids: list[list[int]] = tokenizer(self.render(tokenizer, prompts), add_special_tokens=False)["input_ids"]
        return token_ids
