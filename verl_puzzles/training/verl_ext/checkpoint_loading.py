"""verl pickles each shard as a DTensor, with torch's private device-mesh objects, which a later torch cannot use.

Importing this module makes verl keep only a loaded shard's data, and attach it to the current process's mesh. So a
checkpoint of an earlier release resumes, and its files stay unchanged.
"""

from typing import Any

from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

from verl_puzzles.patches import replace_attribute

_load_checkpoint = FSDPCheckpointManager.load_checkpoint


def load_checkpoint(manager: Any, *args: Any, **kwargs: Any) -> Any:
    """verl's method, with every loaded shard of the model and the optimizer moved to the current mesh."""
    parameter = next(parameter for parameter in manager.model.parameters() if parameter.requires_grad)

    def attach_shard(shard: Any) -> Any:
        # FSDP2 shards every parameter alike, and a resumed run has the same rank count.
        return DTensor.from_local(
            shard._local_tensor, parameter.device_mesh, parameter.placements, shape=shard.shape, stride=shard.stride()
        )

    def attach_shards(owner: Any, state_dict: dict[str, Any], *unused: Any) -> None:
        state_dict.update(tree_map_only(DTensor, attach_shard, dict(state_dict)))

    with (
        manager.model.register_load_state_dict_pre_hook(attach_shards),
        manager.optimizer.register_load_state_dict_pre_hook(attach_shards),
    ):
        return _load_checkpoint(manager, *args, **kwargs)


replace_attribute(FSDPCheckpointManager, "load_checkpoint", load_checkpoint)
