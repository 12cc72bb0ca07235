"""The two extensions that TRAINER=stock plugs into verl through its config."""

import asyncio
import inspect
from functools import cache
from typing import Any, override

from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop

from verl_puzzles.core.reward import complete_result, load_reward_function
from verl_puzzles.patches import check_overrides

_load_function = cache(load_reward_function)


@check_overrides
class StopAgentLoop(SingleTurnAgentLoop):
    """verl has no setting for stop strings."""

    @override
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        return await super().run(sampling_params | {"stop": list(self.config.puzzles.stop)}, **row)


async def compute_score(reward_path: str, reward_name: str, prompt_think_tag: str, **arguments: Any) -> dict[str, Any]:
    """Call a custom reward as verl does, and normalize its result. verl would log a bare score as accuracy."""
    function = _load_function(reward_path, reward_name)
    is_coroutine = inspect.iscoroutinefunction(function)
    result = await (function(**arguments) if is_coroutine else asyncio.to_thread(function, **arguments))
    row = (arguments[name] for name in ("data_source", "solution_str", "ground_truth", "extra_info"))
    return complete_result(result, *row, think_tag=prompt_think_tag)
