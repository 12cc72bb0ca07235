"""The options with which `eval` and `prm` change how a model is prompted, stopped and scored."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from data_builders.errors import UserError
from verl_puzzles.core.generation_config import DEFAULT_REWARD_NAME, PROMPT_PLACEHOLDER, GenerationConfig
from verl_puzzles.core.gpus import get_kv_cache_dtype

Raw = Annotated[bool, typer.Option("--raw", help="Give prompts as plain text, with no chat template.")]
Thinking = Annotated[bool | None, typer.Option("--thinking/--no-thinking", help="The chat template's enable_thinking.")]
Stop = Annotated[list[str] | None, typer.Option(help="End a response after this text. Repeatable.")]
SystemPrompt = Annotated[str | None, typer.Option(help="The system message. By default the run's; '' clears that.")]
PromptTemplate = Annotated[
    str | None, typer.Option(help="Text in which {prompt} is the user message. By default the run's; '' clears that.")
]
RewardOptions = Annotated[
    list[str] | None,
    typer.Option("--reward-option", metavar="KEY=VALUE", help="For the reward, such as rule=reference. Repeatable."),
]
RewardFile = Annotated[
    str | None, typer.Option(help="A Python file or pkg://MODULE with the reward. By default the run's, or built in.")
]
RewardName = Annotated[
    str | None, typer.Option(help=f"The reward function. By default the run's, or {DEFAULT_REWARD_NAME}.")
]
EngineOptions = Annotated[
    list[str] | None,
    typer.Option("--engine-option", metavar="KEY=VALUE", help="For vLLM, such as tensor_parallel_size=2. Repeatable."),
]


def apply_options(
    generation: GenerationConfig,
    *,
    max_tokens: int | None = None,
    raw: bool = False,
    thinking: bool | None = None,
    stop: list[str] | None = None,
    system_prompt: str | None = None,
    prompt_template: str | None = None,
    reward_options: list[str] | None = None,
    dtype: str | None = None,
    kv_cache_dtype: str | None = None,
    engine_options: list[str] | None = None,
) -> GenerationConfig:
    """Return `generation` with each given command-line option applied. Raises UserError for an invalid value."""
    from data_builders.dataset_card import RAW_TEXT_TEMPLATE

    if "" in (stop or []):
        raise UserError("--stop is empty. Give the text that ends a response, such as '</answer>'.")
    if prompt_template and PROMPT_PLACEHOLDER not in prompt_template:
        raise UserError(f"--prompt-template has no {PROMPT_PLACEHOLDER}. Add it where the user message belongs.")
    return replace(
        generation,
        system_prompt=generation.system_prompt if system_prompt is None else system_prompt or None,
        prompt_template=generation.prompt_template if prompt_template is None else prompt_template or None,
        max_response_tokens=max_tokens or generation.max_response_tokens,
        chat_template=RAW_TEXT_TEMPLATE if raw else generation.chat_template,
        chat_template_kwargs=generation.chat_template_kwargs
        | ({} if thinking is None else {"enable_thinking": thinking}),
        stop=stop or generation.stop,
        reward_options=generation.reward_options | parse_key_values("--reward-option", reward_options),
        dtype=dtype or generation.dtype,
        engine_options=generation.engine_options
        | parse_key_values("--engine-option", engine_options)
        | ({"kv_cache_dtype": get_kv_cache_dtype(kv_cache_dtype)} if kv_cache_dtype else {}),
    )


def override_reward(generation: GenerationConfig, file: str | None, name: str | None) -> GenerationConfig:
    """Return `generation` with the reward `file` and function `name`. Another file resets the name and options."""
    from verl_puzzles.core.reward import FILE_PREFIX, PACKAGE_PREFIX

    def normalize_path(path: str) -> str:
        return path if path.startswith(PACKAGE_PREFIX) else str(Path(path.removeprefix(FILE_PREFIX)).resolve())

    if file:
        if normalize_path(file) != normalize_path(generation.reward_path):
            generation = replace(generation, reward_name=DEFAULT_REWARD_NAME, reward_options={})
        generation = replace(generation, reward_path=normalize_path(file), reward_sha256=None)
    return replace(generation, reward_name=name or generation.reward_name)


def parse_key_values(option: str, pairs: list[str] | None) -> dict[str, Any]:
    """Return the KEY=VALUE `pairs` of `option` as a dict. A value that is valid JSON, such as 2, is decoded."""
    values = {}
    for pair in pairs or []:
        key, equals, text = pair.partition("=")
        if not (key and equals):
            raise UserError(f"{option} takes KEY=VALUE, not {pair!r}.")
        try:
            values[key] = json.loads({"True": "true", "False": "false"}.get(text, text))
        except ValueError:
            values[key] = text
    return values
