"""A model's recurrent layers, whose states each pass takes from the pool and gives back to it."""

import copy
from typing import Any, NamedTuple

import torch
from transformers import Cache, DynamicCache, PreTrainedModel, cache_utils

from kvkeep.errors import InvalidArgumentError, UnsupportedError
from kvkeep.step import Bytes, Step
from kvkeep.transformers.survey import RECURRENT_KINDS, layer_kinds, refuse


class _Slot(NamedTuple):
    """One tensor of a layer's state, which to the pool is a recurrent layer of its own."""

    layer: int
    kind: str  # "conv" or "recurrent", as in the names of a Cache's methods.
    number: int  # Among the layer's of that kind.
    shape: torch.Size  # Of one row of a batch.
    dtype: torch.dtype

    def read(self, cache: Cache) -> torch.Tensor:
        return getattr(cache, f"get_{self.kind}_state")(self.layer, self.number)

    def write(self, cache: Cache, rows: torch.Tensor) -> None:
        getattr(cache, f"update_{self.kind}_state")(rows, self.layer, self.number)

    def view(self, content: Bytes) -> torch.Tensor:
        return torch.from_dlpack(content).view(self.dtype).view(self.shape)


class RecurrentStates:
    """Learns their shapes from transformers' own cache, on `tokens`. False if there are none."""

    def __init__(self, model: PreTrainedModel, tokens: list[int], keyword: str) -> None:
        self._slots: list[_Slot] = []
        self._counts: list[int] = []  # [layer] Of states of each kind, and 0 if it has none.
        kinds = layer_kinds(model)
        recurrent = [layer for layer, kind in enumerate(kinds) if kind in RECURRENT_KINDS]
        if not recurrent:
            return
        if not hasattr(Cache, "get_conv_state"):
            refuse(model, "its recurrent layers need a later release of transformers")

        start, rest = torch.tensor([tokens], device=model.device).tensor_split(2, dim=1)
        cache = DynamicCache(config=model.config)
        try:
            model(start, use_cache=True, **{keyword: cache})
        except ValueError as error:
            refuse(model, f"it cannot run on transformers' usual cache: {error}")
        self._counts = [getattr(layer, "number_of_states", 0) for layer in cache.layers]
        for layer in recurrent:
            found = [
                _Slot(layer, kind, number, state.shape[1:], state.dtype)
                for kind in ("conv", "recurrent")
                for number, state in getattr(cache.layers[layer], f"{kind}_states").items()
                if state is not None
            ]
            if not found:
                refuse(model, "its recurrent layers keep their state outside the cache")
            self._slots += found

        # Some scans start afresh in each pass of several tokens. Comparing outputs would miss that
        # where a state fades quickly, but a NaN never does.
        for slot in filter(lambda slot: slot.layer == recurrent[0], self._slots):
            spoilt = copy.deepcopy(cache)
            slot.read(spoilt).fill_(torch.nan)
            if not model(rest, use_cache=True, **{keyword: spoilt}).logits.isnan().any():
                refuse(model, "its recurrent layers lose their state in a pass of several tokens")

    def __bool__(self) -> bool:
        return bool(self._slots)

    def sizes(self) -> list[int]:
        return [slot.shape.numel() * slot.dtype.itemsize for slot in self._slots]

    def empty_layers(self) -> list[Any]:
        """For a Cache of one pass. Its attention layers stay empty."""
        return [
            cache_utils.LinearAttentionLayer(count) if count else cache_utils.DynamicLayer()
            for count in self._counts
        ]

    def load(self, step: Step, rows: list[int], batch_size: int, cache: Cache) -> None:
        """`rows` are those of the step's parts. Others, and those at position 0, get zeros."""
        if not any(part.first_position for part in step.parts):
            return
        for index, slot in enumerate(self._slots):
            states = step.map_state(index)
            stacked = slot.view(states[0].after).new_zeros(batch_size, *slot.shape)
            for row, (before, _) in zip(rows, states, strict=True):
                if before is not None:
                    stacked[row] = slot.view(before)
            slot.write(cache, stacked)

    def store(self, step: Step, rows: list[int], cache: Cache) -> None:
        for index, slot in enumerate(self._slots):
            batch = slot.read(cache)
            if batch.requires_grad:
                raise UnsupportedError("kvkeep's states have no gradient: use torch.no_grad()")
            if (batch.shape[1:], batch.dtype) != (slot.shape, slot.dtype):
                raise InvalidArgumentError(
                    "the model's state has another shape or dtype now: make a new ModelCache"
                )
            for row, state in zip(rows, step.map_state(index), strict=True):
                slot.view(state.after).copy_(batch[row])
