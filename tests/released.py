"""fixtures/release-0.1.0.tar.xz: what commit 016f266 wrote for a tiny random Qwen3, without its logs.

`run` is two steps of countdown/smollm2_135m with RL_OVERRIDES and reward.py, then `eval` and `report`. `value-run` is
two steps of prm/smollm2_135m with VALUE_OVERRIDES, on `value-data`, which `prm build` made from `value-rollouts`.
"""

import tarfile
from pathlib import Path

ORIGINAL_ROOT = "/tmp/released"
RL_OVERRIDES = [
    "data.max_prompt_length=512",
    "data.max_response_length=8",
    "data.train_batch_size=4",
    "actor_rollout_ref.actor.optim.lr=1e-2",
    "actor_rollout_ref.model.lora_rank=8",
    "puzzles.host_memory_gb=7",
]
VALUE_OVERRIDES = ["model.lora_rank=8", "optim.lr=1e-2"]


def unpack_release(directory):
    """Unpack into `directory`, as if the files had been written there."""
    with tarfile.open(Path(__file__).with_name("fixtures") / "release-0.1.0.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    for path in directory.rglob("*.json"):
        if ORIGINAL_ROOT in (text := path.read_text()):
            path.write_text(text.replace(ORIGINAL_ROOT, str(directory)))
    return directory
