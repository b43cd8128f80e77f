"""The attention function that a model is switched to, and what it does in a pass over the pool."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from kvkeep.errors import UnsupportedError
from kvkeep.step import Step

# The keyword argument that carries an Attender from a model's `forward` down to its attention.
ATTENDER = "kvkeep_attender"


class Attender(Protocol):
    def __call__(
        self,
        module: torch.nn.Module,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        options: dict[str, Any],
    ) -> torch.Tensor | None:
        """[batch][head][token][dim] to [batch][token][head][dim], or None for the model's own."""


def is_switched(model: PreTrainedModel) -> bool:
    return str(model.config._attn_implementation).startswith("kvkeep_")


def switch_attention(model: PreTrainedModel) -> None:
    """Calls that bring no Attender still get PyTorch's attention, or the model's eager one."""
    if is_switched(model):
        return
    current = model.config._attn_implementation
    plain = "sdpa" if current != "eager" and model._supports_sdpa else "eager"
    name = f"kvkeep_{plain}"
    AttentionInterface.register(name, partial(_attention, plain))
    AttentionMaskInterface.register(name, AttentionMaskInterface()[plain])
    model.set_attn_implementation(name)


def _attention(
    plain: str,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> Any:
    attender: Attender | None = options.pop(ATTENDER, None)
    given = options | {"attention_mask": attention_mask}
    if attender and (outputs := attender(module, query, key, value, given)) is not None:
        return outputs, None
    function: Callable[..., Any]
    if plain == "eager":  # Each model's file has its own.
        function = sys.modules[type(module).__module__].eager_attention_forward
    else:
        function = AttentionInterface()[plain]
    return function(module, query, key, value, attention_mask, **options)


class PagedAttender:
    """Stores and attends for each layer of one forward pass, in the order of their calls."""

    def __init__(self, step: Step, active: torch.Tensor | None) -> None:
        self.step = step
        self._active = active  # The indices in [batch * token] of the step's rows. None is all.
        self._layer = 0

    def __call__(
        self,
        module: torch.nn.Module,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        options: dict[str, Any],
    ) -> torch.Tensor:
        if any(tensor.requires_grad for tensor in (queries, keys, values)):
            raise UnsupportedError("kvkeep's attention has no gradient: use torch.no_grad()")
        if options.get("dropout"):
            raise UnsupportedError("kvkeep's attention has no dropout: call model.eval()")
        # A pass gives the model a mask of one element a row. Any other is of the model's making.
        if (mask := options["attention_mask"]) is not None and mask.shape[1:] != (1, 1, 1):
            raise UnsupportedError("kvkeep's attention cannot apply this model's own mask")
        batch, heads, wanted, _ = queries.shape
        tokens = keys.shape[2]
        if wanted < tokens:  # Layers that reuse earlier layers' KV may keep only the last queries.
            queries = torch.nn.functional.pad(queries, (0, 0, tokens - wanted, 0))
        outputs = queries.new_empty(self.step.rows, heads, values.shape[-1])
        sinks = options.get("s_aux")
        self.step.append(self._layer, self._rows(keys), self._rows(values))
        self.step.attend(
            self._layer,
            self._rows(queries),
            outputs,
            scale=options.get("scaling"),
            soft_cap=options.get("softcap") or 0,
            sinks=() if sinks is None else sinks.tolist(),
        )
        self._layer += 1
        if self._active is not None:
            padded = outputs.new_zeros(batch * tokens, *outputs.shape[1:])
            outputs = padded.index_copy_(0, self._active, outputs)
        return outputs.unflatten(0, (batch, tokens))[:, -wanted:]

    def _rows(self, states: torch.Tensor) -> torch.Tensor:
        rows = states.transpose(1, 2).flatten(0, 1)
        return rows if self._active is None else rows[self._active]
