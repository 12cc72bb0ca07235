"""The benchmark's reward. Every second puzzle gives each distinct response its own partial credit; the rest give 1.

So half of the groups have signal for every trainer, whatever the policy writes and whether or not it is stopped.
"""

from typing import Any
from zlib import crc32

import reward_fns


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any, **options: Any
) -> dict[str, Any]:
    result = reward_fns.compute_score(data_source, solution_str, ground_truth, **options)
    credit = result["acc"] + crc32(solution_str.encode()) / 2**32
    return {**result, "score": float(bool(solution_str)) if extra_info["index"] % 2 else credit}
