"""Generation through an OpenAI-compatible API. Needs the `openai` package, and neither torch nor vLLM."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from threading import Event
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from data_builders.errors import UserError
from data_builders.rows import Messages
from verl_puzzles.core.console import escape_control_characters
from verl_puzzles.core.generation_config import GenerationConfig
from verl_puzzles.inference.engine import Sampling

KEY_VARIABLE = "OPENAI_API_KEY"
MATCHED_STOP_FIELDS = ("stop_reason", "matched_stop")  # vLLM's and SGLang's; the standard API has none
MAX_ERROR_CHARACTERS = 500
SEED_LIMIT = 1 << 31  # some servers take only 32-bit seeds


@dataclass(frozen=True)
class EndpointRequest:
    id: str
    sample: int
    messages: Messages
    seed: int


@dataclass(frozen=True)
class Response:
    text: str
    tokens: int | None
    finish_reason: str  # "stop" or "length"


@dataclass(frozen=True)
class Endpoint:
    """An API at `base_url`. The key is read from `KEY_VARIABLE`; `timeout` is in seconds, for each attempt."""

    base_url: str = field(repr=False)  # it can hold credentials
    concurrency: int = 16
    retries: int = 5
    timeout: float = 600

    def __post_init__(self) -> None:
        try:
            url = urlsplit(self.base_url)
            is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and "@" not in url.path
        except ValueError:
            is_valid = False
        if not is_valid:
            raise UserError("--base-url is not an HTTP URL. Give one such as http://127.0.0.1:8000/v1.")

    @property
    def public_url(self) -> str:
        """`base_url` without its user, password and query."""
        url = urlsplit(self.base_url)
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}"

    def generate(
        self, requests: Sequence[EndpointRequest], config: GenerationConfig, sampling: Sampling
    ) -> Iterator[tuple[EndpointRequest, Response]]:
        """Yield each of `requests` with its response under `config` and `sampling`, as it arrives.

        After a request has failed, this yields the responses in flight and then raises UserError.
        """
        try:
            import openai
        except ImportError as error:
            raise UserError("--base-url needs the openai client. Install the extra verl-puzzles[openai].") from error
        url, key = urlsplit(self.base_url), os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} has a character that no key has. Set it again.")
        query, omits_matched_stop = dict(parse_qsl(url.query)), Event()
        failures: list[tuple[str, str]] = []
        client = openai.OpenAI(
            base_url=url._replace(query="", fragment="").geturl(),
            api_key=key or "none",  # the client requires one, and a local server does not
            default_query=query,
            max_retries=self.retries,
            timeout=self.timeout,
        )

        def complete_request(request: EndpointRequest) -> tuple[EndpointRequest, Response] | None:
            try:
                if not failures:
                    return request, _fetch_response(client, request, config, sampling, omits_matched_stop)
            except openai.APIStatusError as error:
                failures.append((request.id, f"status {error.status_code}: {error.body}"))
            except openai.OpenAIError as error:
                failures.append((request.id, f"{error} {error.__cause__ or ''}".strip()))
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                failures.append((request.id, f"the response is not a finished completion ({error!r})"))
            return None

        # Unlike an executor's, these threads do not delay the exit after Ctrl-C.
        with client, ThreadPool(self.concurrency) as pool:
            yield from filter(None, pool.imap_unordered(complete_request, requests))
        if failures:
            id, cause = failures[0]
            secrets = filter(None, [key, url.username, url.password, *query.values()])
            for secret in sorted({form for each in secrets for form in (each, unquote(each))}, key=len, reverse=True):
                cause = cause.replace(secret, "***")  # a server can echo them
            raise UserError(
                f"The request for {id!r} to {self.public_url} failed: "
                f"{escape_control_characters(cause[:MAX_ERROR_CHARACTERS])}. Check the server, --base-url, --model "
                f"and {KEY_VARIABLE}. The finished completions are kept, and the same command resumes."
            )


def _fetch_response(
    client: Any, request: EndpointRequest, config: GenerationConfig, sampling: Sampling, omits_matched_stop: Event
) -> Response:
    """A server removes the stop string. If it does not say which one matched, the text is cut here instead."""
    messages, sends_stop = config.format_messages(request.messages), config.stop and not omits_matched_stop.is_set()
    extensions = {"top_k": sampling.top_k, "chat_template_kwargs": config.chat_template_kwargs}
    options = {"model": config.model, "temperature": sampling.temperature, "top_p": sampling.top_p}
    options["extra_body"] = {name: value for name, value in extensions.items() if value}
    options |= {"seed": request.seed % SEED_LIMIT} if sampling.temperature else {}
    options |= {"stop": config.stop} if sends_stop else {}
    limit = config.max_response_tokens
    if config.chat_template:  # the raw text template
        prompt = "".join(message["content"] for message in messages)
        result = client.completions.create(prompt=prompt, max_tokens=limit, **options)
        text = result.choices[0].text
    else:
        result = client.chat.completions.create(messages=messages, max_completion_tokens=limit, **options)
        text = _join_reasoning(result.choices[0].message)
    choice, tokens = result.choices[0], result.usage and result.usage.completion_tokens
    text.encode()  # raises for a missing text, or a lone surrogate that no record could store
    if choice.finish_reason not in ("stop", "length"):
        raise ValueError(f"finish_reason is {choice.finish_reason}")
    if sends_stop and choice.finish_reason == "stop":
        matches = [getattr(choice, name) for name in MATCHED_STOP_FIELDS if hasattr(choice, name)]
        if not matches:
            omits_matched_stop.set()
            return _fetch_response(client, request, config, sampling, omits_matched_stop)
        text += matches[0] if matches[0] in config.stop else ""
    end = min((text.index(stop) + len(stop) for stop in config.stop if stop in text), default=None)
    if end is not None and end < len(text):
        return Response(text[:end], None, "stop")
    return Response(text, tokens, choice.finish_reason)


def _join_reasoning(message: Any) -> str:
    """The text as the model wrote it. Reasoning with no content after it stays open, so it is never an answer."""
    content = message.content or ""
    reasoning = getattr(message, "reasoning", None) or getattr(message, "reasoning_content", None)
    return f"<think>{reasoning}{content and '</think>'}{content}" if reasoning else content
