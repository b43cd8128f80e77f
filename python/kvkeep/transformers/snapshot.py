"""All of a model in memory that its keys and values depend on, at one moment.

PyTorch counts most writes to a tensor, but not those through `.data` or NumPy, and nothing counts a
change of adapter. So a snapshot describes every module, which is quick, and its digest reads every
tensor, which takes about as long as a pass over one token.
"""

import dataclasses
import hashlib
import secrets
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from functools import partial
from numbers import Number
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from kvkeep import _native

_SCALARS = {bool, int, float, str, bytes, type(None)}
# Attributes without bearing on what a module computes, or that are described in another way.
_BOOKKEEPING = {
    *vars(torch.nn.Module()),
    *("_is_hf_initialized", "name_or_path", "warnings_issued", "gradient_checkpointing"),
    *("peft_config", "_active_adapter", "_disable_adapters"),
    *("forward", "prepare_inputs_for_generation"),
}
_CONFIG_BOOKKEEPING = {
    *("_name_or_path", "_commit_hash", "architectures", "transformers_version"),
    *("dtype", "use_cache", "bos_token_id", "eos_token_id", "pad_token_id"),
}
# A hook can do anything, so it is known only by its number in this process.
_PROCESS = secrets.token_hex(16)
# Functions that are known by their `id`. They are kept, so that no other gets it.
_functions: dict[int, object] = {}
# A prime, so that rows of words do not line up with those of a matrix.
_FOLD_WORDS = 4093


class Snapshot:
    def __init__(self, model: PreTrainedModel) -> None:
        self.has_hooks = False
        self.has_dropout = False
        # Some kinds of RoPE pick their frequencies by the longest row of each pass.
        self.keys_depend_on_length = False
        # Whether the tensors and the config say all there is to say, as they do of a model that
        # transformers has just loaded.
        self.is_stock = True
        self._head = model.get_output_embeddings()
        self._tensors: list[torch.Tensor] = []
        self._records: dict[int, int] = {}
        device = model.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        hooks = torch.nn.modules.module
        shared_hooks = self._hooks(hooks._global_forward_pre_hooks | hooks._global_forward_hooks)
        self._description = [str(autocast), shared_hooks, self._module(model)]
        self.is_stock &= not (autocast or self.has_hooks)
        self._writes = [(t.data_ptr(), t.is_inference() or t._version) for t in self._tensors]

    def looks_like(self, other: "Snapshot") -> bool:
        """False after any change but a write that PyTorch does not count."""
        return self._writes == other._writes and self._description == other._description

    def digest(self) -> str:
        """Of the description, and of what the tensors hold now."""
        distinct = {id(tensor): tensor for tensor in self._tensors}  # Tied weights are read once.
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            sums = dict(zip(distinct, threads.map(_checksum, distinct.values()), strict=True))
        content = b"".join(sums[id(tensor)] for tensor in self._tensors)
        return hashlib.sha256(repr(self._description).encode() + content).hexdigest()

    def _module(self, module: torch.nn.Module | None, idle: Collection[str] = ()) -> object:
        """`idle` names the adapters to leave out of a container that has an entry for each."""
        if module is None:
            return None
        kind, fields = type(module), vars(module)
        rope = str(fields.get("rope_type", ""))
        if "dynamic" in rope or "longrope" in rope:  # It rewrites itself as it runs.
            self.keys_depend_on_length = True
            return rope
        self.is_stock &= kind.__module__.startswith(("torch.", "transformers"))
        self.has_dropout |= module.training and isinstance(module, torch.nn.Dropout)
        hooks = [] if module is self._head else self._own_hooks(module)

        adapters, idle_below = None, set()
        if hasattr(kind, "adapter_layer_names"):  # A layer of PEFT's.
            active = [] if module.disable_adapters else list(module.active_adapters)
            adapters = (active, module.disable_adapters)
            held = set(_adapters_of(module))
            # With a hook, PEFT gives each row of a batch an adapter of its own.
            if not hooks and not fields.get("merged_adapters"):
                if held.isdisjoint(active) and "base_layer" in module._modules:
                    return self._module(module.base_layer)
                idle = idle_below = held.difference(active)

        names = fields.keys() - _BOOKKEEPING
        if isinstance(module, PreTrainedModel):
            names = {name for name in names if not name.startswith("_")}
        attributes = {name: fields[name] for name in sorted(names)}
        children = [
            (
                name,
                self._module(
                    child, idle_below if idle_below and hasattr(type(child), "keys") else ()
                ),
            )
            for name, child in module._modules.items()
            if name not in idle
        ]
        own = self._value(attributes | module._parameters | module._buffers, idle)
        return kind.__module__, kind.__qualname__, hooks, adapters, own, children

    def _own_hooks(self, module: torch.nn.Module) -> list[object]:
        hooks = []
        if module._forward_pre_hooks or module._forward_hooks:
            hooks = self._hooks(module._forward_pre_hooks | module._forward_hooks)
        if (forward := vars(module).get("forward")) is not None:
            _functions[id(forward)] = forward
            hooks += self._hooks({id(forward): None})
        return hooks

    def _hooks(self, hooks: dict[int, Any]) -> list[object]:
        """Less kvkeep's and transformers' own, which change no key or value."""
        foreign: list[object] = [
            (_PROCESS, number)
            for number, hook in hooks.items()
            if not str(getattr(hook, "__module__", "")).startswith(("kvkeep.", "transformers."))
        ]
        self.has_hooks |= bool(foreign)
        return foreign

    def _value(self, value: Any, idle: Collection[str] = ()) -> object:
        """A copy in plain values, with a `repr` that is the same in every process."""
        if type(value) in _SCALARS:
            return value
        if isinstance(value, torch.Tensor):
            self._tensors += _plain_tensors(value)
            return value.dtype, value.shape
        if isinstance(value, dict):
            return [(str(k), self._value(v, idle)) for k, v in value.items() if k not in idle]
        if isinstance(value, list | tuple):
            return [self._value(item) for item in value]
        if (held := _record_fields(value)) is not None:
            if id(value) in self._records:  # Many modules refer to one config.
                return self._records[id(value)]
            self._records[id(value)] = len(self._records)
            return self._value(held)
        if isinstance(value, partial):
            return self._value([value.func, value.args, value.keywords])
        if isinstance(value, set | frozenset):
            return sorted(str(item) for item in value if item not in idle)
        return _leaf(value)


def _record_fields(value: Any) -> dict[str, object] | None:
    if isinstance(value, PreTrainedConfig):
        fields = vars(value)
        return {name: fields[name] for name in sorted(fields.keys() - _CONFIG_BOOKKEEPING)}
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return vars(value) if isinstance(value, SimpleNamespace) else None


def _leaf(value: Any) -> object:
    """A function or a class is known by its name, and an unknown object by that of its class."""
    if isinstance(value, Enum | torch.dtype | Number | np.generic):
        return str(value)
    if isinstance(value, np.ndarray):
        content = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
        return str(value.dtype), value.shape, hashlib.sha256(content).digest()
    named = getattr(value, "__func__", value) if hasattr(value, "__qualname__") else type(value)
    if "<" not in named.__qualname__:
        return getattr(named, "__module__", None), named.__qualname__
    _functions[id(named)] = named  # Lambdas and closures share their names.
    return _PROCESS, id(named)


def _adapters_of(layer: torch.nn.Module) -> Iterator[str]:
    for name in layer.adapter_layer_names:
        container = attrgetter(name)(layer)
        yield from container.keys() if hasattr(container, "keys") else layer.active_adapters


def _plain_tensors(tensor: Any) -> list[torch.Tensor]:
    """A subclass, such as a quantised weight, may keep its content in other tensors."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    names, _ = tensor.__tensor_flatten__()
    return [plain for name in names for plain in _plain_tensors(getattr(tensor, name))]


def _checksum(tensor: torch.Tensor) -> bytes:
    content = tensor.detach().contiguous().view(-1).view(torch.uint8)
    return _native.checksum(content if content.is_cpu else fold(content).cpu())


def fold(content: torch.Tensor) -> torch.Tensor:
    """Shrinks bytes where they lie, so that a GPU's need not cross the bus: to the sums of each row
    and each column of their words. Only a change that cancels out in all of those is lost."""
    whole = len(content) - len(content) % (4 * _FOLD_WORDS)
    aligned = content.clone() if content.storage_offset() % 4 else content
    words = aligned[:whole].view(torch.int32).view(-1, _FOLD_WORDS)
    sums = [words.sum(axis, dtype=torch.int32).view(torch.uint8) for axis in (0, 1)]
    return torch.cat([*sums, content[whole:]])
