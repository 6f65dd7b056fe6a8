"""The weights and buffers that a validation saw. An EMA swaps others in before and after it."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor

Checksums = dict[str, tuple[torch.dtype, int]]  # by key of the `state_dict`

_SAME_SIZE = {1: torch.uint8, 2: torch.int16}


def checksums(state: Mapping[str, Any]) -> Checksums:
    """Each tensor's bits, summed on its device, which is far faster than a hash on the host."""
    sums: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in state.items():
        with suppress(RuntimeError, ValueError):  # sparse, packed or not yet initialised
            for part in _local_parts(tensor):
                bits = part.reshape(-1).view(_SAME_SIZE.get(part.element_size(), torch.int32))
                on_device = sums[part.device]
                on_device[name] = bits.sum(dtype=torch.int32) + on_device.get(name, 0)
    return {
        name: (state[name].dtype, value)
        for device, named in sums.items()
        if named and device.type != "meta"
        for name, value in zip(named, torch.stack([*named.values()]).tolist(), strict=True)
    }


class WeightSnapshot:
    """Every rank makes one together, since a sharded model gathers its `state_dict`."""

    def __init__(
        self, trainer: Trainer, copy_shards: bool = False, copy_whole: bool = False
    ) -> None:
        """Each rank writes its own shards, but only one writes the whole tensors."""
        state = trainer.strategy.lightning_module_state_dict()
        self.checksums = checksums(state)
        self.tensors: dict[str, Tensor] = {}
        for name in self.checksums:
            if _is_shard(state[name]) and copy_shards:
                self.tensors[name] = state[name].clone()
            elif not _is_shard(state[name]) and copy_whole:
                self.tensors[name] = state[name].to("cpu", copy=True)

    def put_into(self, state: dict[str, Any], trainer: Trainer) -> dict[str, Tensor]:
        """Make a `state_dict` hold these weights. Returns the whole tensors that it held before."""
        now = checksums(state)
        changed = [
            name for name in self.tensors if name in now and now[name] != self.checksums[name]
        ]
        holder = {now[name]: name for name in changed}
        trained = _paths_to_trained_parameters(trainer) if changed else set()

        def nearness(name: str) -> int:
            return len(trained.intersection(_paths(name)))

        displaced = {}
        for name in changed:
            # A module's own EMA copy holds the training weights while the two are exchanged.
            # Saved like that, the next exchange would validate the training weights.
            source = holder.get(self.checksums[name])
            if source is None or nearness(source) <= nearness(name):
                displaced[name], state[name] = state[name], self.tensors[name]
        return {name: tensor for name, tensor in displaced.items() if not _is_shard(tensor)}

    def agrees_with(self, saved: Checksums) -> bool:
        """Whether a file that `put_into` filled still holds these weights, if renamed or cast."""
        values = set(self.checksums.values())
        return all(
            checksum in values
            for name, checksum in saved.items()
            if name in self.checksums and checksum[0] == self.checksums[name][0]
        )


def _paths_to_trained_parameters(trainer: Trainer) -> set[str]:
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    trained = {id(one) for group in groups for one in group["params"] if one.requires_grad}
    named = trainer.lightning_module.named_parameters()
    return {path for name, one in named if id(one) in trained for path in _paths(name)}


def _paths(name: str) -> list[str]:
    """From "a.b.c": ["a", "a.b", "a.b.c"]"""
    return list(accumulate(name.split("."), "{}.{}".format))


def _is_shard(tensor: Any) -> bool:
    return hasattr(tensor, "to_local") or hasattr(tensor, "local_shards")


def _local_parts(tensor: Any) -> list[Tensor]:
    if hasattr(tensor, "local_shards"):
        return [shard.tensor for shard in tensor.local_shards()]
    if hasattr(tensor, "to_local"):
        return [tensor.to_local()]
    return [tensor.detach()] if isinstance(tensor, Tensor) and not tensor.is_quantized else []
