"""verl makes several Ray calls for each rollout and streams every token. This server takes a batch in one call."""

import asyncio
import math
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import ray
from verl.workers.rollout.vllm_rollout.utils import VLLM_LORA_INT_ID, VLLM_LORA_NAME, VLLM_LORA_PATH
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer, vLLMReplica
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind


@dataclass
class Sample:
    token_ids: list[int]
    log_probs: list[float]
    truncated: bool


class GroupServer(vLLMHttpServer):
    async def generate_groups(
        self, prompts: list[list[int]], sampling: dict[str, Any], count: int, weights_step: int
    ) -> list[list[Sample]]:
        """Return `count` samples for each of `prompts`, from the adapter as it was after `weights_step`."""
        if self.global_steps != weights_step or VLLM_LORA_INT_ID not in await self.engine.list_loras():
            raise RuntimeError(f"The adapter is not reaching vLLM: it does not hold step {weights_step}'s weights.")
        adapter = LoRARequest(VLLM_LORA_NAME, VLLM_LORA_INT_ID, VLLM_LORA_PATH)
        greedy = sampling["temperature"] == 0  # vLLM refuses several greedy samples, which would all be the same
        parameters = SamplingParams(
            n=1 if greedy else count,
            logprobs=0,
            output_kind=RequestOutputKind.FINAL_ONLY,
            detokenize=bool(sampling["stop"]),
            **sampling,
        )

        async def generate_group(prompt: list[int]) -> list[Sample]:
            stream = self.engine.generate({"prompt_token_ids": prompt}, parameters, uuid4().hex, lora_request=adapter)
            (result,) = [result async for result in stream]
            return [_read_sample(output) for output in result.outputs] * (count if greedy else 1)

        return await asyncio.gather(*map(generate_group, prompts))


def _read_sample(output: Any) -> Sample:
    if output.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM ended a rollout with '{output.finish_reason}'.")
    if math.isnan(output.cumulative_logprob):  # vLLM still picks a token, which would be scored and trained on
        raise RuntimeError("The model's logits are NaN in vLLM. Check the learning rate, dtype and KV cache type.")
    log_probs = [choices[token].logprob for token, choices in zip(output.token_ids, output.logprobs, strict=True)]
    return Sample(list(output.token_ids), log_probs, output.finish_reason == "length")


class GroupReplica(vLLMReplica):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.server_class = ray.remote(GroupServer)
