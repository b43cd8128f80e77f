"""Learns a model's layers, and the constants to quantise them with, by watching it run."""

from typing import Any, NamedTuple, NoReturn

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from kvkeep.calibration import Calibration, Rope
from kvkeep.errors import UnsupportedError
from kvkeep.layout import Layer, Layout
from kvkeep.transformers.attention import ATTENDER

# Of a config's `layer_types`. A "hybrid" layer is of both kinds.
_HYBRID_KINDS = {"hybrid", "hybrid_sliding"}
_ATTENTION_KINDS = {"full_attention", "sliding_attention", "chunked_attention", *_HYBRID_KINDS}
RECURRENT_KINDS = {"conv", "linear_attention", *_HYBRID_KINDS}
_KNOWN_KINDS = {*_ATTENTION_KINDS, *RECURRENT_KINDS, "mlp", "moe"}
_OWN_ATTENTION = "it does not use transformers' attention interface"


class _Sample(NamedTuple):
    """Tensors are [token][head][dim]."""

    layer_index: int
    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor


def layer_kinds(model: PreTrainedModel) -> list[str]:
    kinds = getattr(model.config.get_text_config(), "layer_types", None)
    return list(kinds or ["full_attention"])


def has_attention(model: PreTrainedModel) -> bool:
    return not _ATTENTION_KINDS.isdisjoint(layer_kinds(model))


def refuse(model: PreTrainedModel, fault: str) -> NoReturn:
    raise UnsupportedError(f"kvkeep cannot serve this {type(model).__name__}: {fault}")


def check_architecture(model: PreTrainedModel) -> None:
    kinds = set(layer_kinds(model))
    dense = kinds.isdisjoint(RECURRENT_KINDS)
    devices = {parameter.device for parameter in model.parameters()}
    if model.config.is_encoder_decoder or not model.can_generate():
        fault = "it is not a decoder-only language model"
    elif others := kinds - _KNOWN_KINDS:
        fault = f"it has layers of an unknown kind: {', '.join(sorted(others))}"
    elif dense and getattr(model, "_is_stateful", False):
        fault = "it has a recurrent state that its config does not describe"
    elif dense and not model.is_backend_compatible():
        fault = _OWN_ATTENTION
    elif len(devices) > 1 or model.device.type not in ("cpu", "cuda"):
        fault = "its weights are not all on the CPU, or all on one CUDA device"
    elif model.training:
        fault = "it is in training mode: call model.eval()"
    else:
        return
    refuse(model, fault)


class Survey:
    """What each layer's attention is given, on `tokens`."""

    def __init__(self, model: PreTrainedModel, tokens: list[int]) -> None:
        self._model = model
        self._samples: list[_Sample] = []
        if not has_attention(model):
            return
        inputs = torch.tensor([tokens], device=model.device)
        # Given a count of logits, not their indices, some models drop their last layers' queries.
        last = inputs.new_tensor([len(tokens) - 1])
        model(inputs, use_cache=False, logits_to_keep=last, **{ATTENDER: self._record})
        # Most hybrids use the interface without saying so. Each of their layers must then show it.
        attending = sum(kind in _ATTENTION_KINDS for kind in layer_kinds(model))
        if not model.is_backend_compatible() and len(self._samples) != attending:
            refuse(model, _OWN_ATTENTION)

    def spans(self) -> list[dict[str, Any]]:
        """What each layer sees, by the config as it now is."""
        config = self._model.config.get_text_config()
        return [_span(config, sample.layer_index) for sample in self._samples]

    def layout(self, kv_cache_dtype: str, block_size: int, state_bytes: list[int]) -> Layout:
        layers = [
            Layer(
                kv_heads=sample.keys.shape[1],
                key_dim=sample.keys.shape[2],
                value_dim=sample.values.shape[2],
                kv_cache_dtype=kv_cache_dtype,
                **span,
            )
            for sample, span in zip(self._samples, self.spans(), strict=True)
        ]
        return Layout(layers, block_size, state_bytes=state_bytes)

    def constants(self, layout: Layout) -> bytes:
        tables = [
            tuple(buffer.tolist())
            for name, buffer in self._model.named_buffers()
            if name.endswith("inv_freq")
        ]
        ropes = [_find_rope(sample.keys, list(dict.fromkeys(tables))) for sample in self._samples]
        calibration = Calibration(layout, ropes)
        for layer, sample in enumerate(self._samples):
            calibration.add(layer, sample.queries, sample.keys, sample.values)
        return calibration.finish()

    def _record(
        self,
        module: torch.nn.Module,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        options: dict[str, Any],
    ) -> None:
        if options.get("position_bias") is not None:
            refuse(self._model, "its attention adds a bias of its own to the scores")
        rows = (states[0].transpose(0, 1).cpu().contiguous() for states in (queries, keys, values))
        self._samples.append(_Sample(getattr(module, "layer_idx", len(self._samples)), *rows))


def _span(config: PreTrainedConfig, layer_index: int) -> dict[str, Any]:
    """By the rule of transformers' own cache."""
    kinds = getattr(config, "layer_types", None)
    for named, source, option in [
        (("sliding_attention", "hybrid_sliding"), "sliding_window", "sliding_window"),
        (("chunked_attention",), "attention_chunk_size", "chunk_size"),
    ]:
        tokens = getattr(config, source, None)
        if tokens and (not kinds or kinds[layer_index] in named):
            return {option: tokens}
    return {}


def _find_rope(keys: torch.Tensor, tables: list[tuple[float, ...]]) -> Rope:
    """No config says which channels turn. The right guess leaves the keys the largest mean."""
    dim = keys.shape[2]
    guesses = [
        Rope(table, first, interleaved)
        for table in tables
        if 2 * len(table) <= dim
        for first in sorted({0, dim - 2 * len(table)})
        for interleaved in (False, True)
    ]
    return max([Rope(), *guesses], key=lambda rope: _mean_power(keys.float(), rope))


def _mean_power(keys: torch.Tensor, rope: Rope) -> float:
    """Of the keys, once each is turned back to position 0."""
    pairs = len(rope.frequencies)
    turned = keys[..., rope.first_channel : rope.first_channel + 2 * pairs]
    x, y = (turned[..., ::2], turned[..., 1::2]) if rope.interleaved else turned.tensor_split(2, -1)
    angles = torch.arange(len(keys))[:, None, None] * torch.tensor(rope.frequencies)
    back = torch.complex(x, y) * torch.polar(torch.ones_like(angles), -angles)
    parts = [keys.mean(0), turned.mean(0), back.mean(0).abs()]
    whole, before, after = (float(part.square().sum()) for part in parts)
    return whole - before + after
