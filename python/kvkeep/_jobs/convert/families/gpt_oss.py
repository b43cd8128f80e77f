"""gpt-oss: attention with sinks, sliding in every other layer, then experts with biases."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

from kvkeep._jobs.convert.architecture import Architecture, Metadata
from kvkeep._jobs.convert.attention import Attention
from kvkeep._jobs.convert.encoding import MXFP4_BLOCK_ELEMENTS
from kvkeep._jobs.convert.feed_forward import Experts
from kvkeep._jobs.convert.rope import Rope, rope_settings
from kvkeep._jobs.convert.settings import Settings
from kvkeep._jobs.convert.tensors import Module, TensorSpec

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


class GptOss(Architecture):
    MODEL_CLASSES = ("GptOssForCausalLM",)
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        "head_dim": 64,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "max_position_embeddings": 131072,
        "num_attention_heads": 64,
        "num_experts_per_tok": 4,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
        "num_local_experts": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "sliding_window": 128,
        "vocab_size": 201088,
    }
    name = "gpt-oss"

    def __init__(self, config: Settings) -> None:
        if "rope_parameters" not in config:
            config = replace(config, fields=config.fields | {"rope_parameters": _DEFAULT_ROPE})
        super().__init__(config)
        config.require("attention_bias", True)
        config.require("swiglu_alpha", 1.702)
        config.require("swiglu_limit", 7)
        config.require("tie_word_embeddings", False)
        self._attention = Attention.read(config)
        self._experts = Experts.read(config, "num_local_experts", "intermediate_size")
        self._own = self._window_metadata("num_hidden_layers", 2)
        if self._own["attention.sliding_window_pattern"] == 1:
            raise config.unsupported("layer_types", "some layer must slide")
        self.rope = Rope.read(config, self._attention.head_dim, handled=["truncate"])
        is_yarn = self.rope.original_context_length is not None
        if is_yarn and not rope_settings(config).get("truncate", bool, True):
            # For src/server/llama/rope.h. llama.cpp has no such setting, and ignores the key.
            self._own["rope.kvkeep.divisors"] = self.rope.untruncated_yarn_divisors()
        for field in ("hidden_size", "intermediate_size") if self.has_mxfp4_experts else ():
            if config.positive(field, int) % MXFP4_BLOCK_ELEMENTS:
                raise config.unsupported(field, "it must be whole blocks of MXFP4")

    def _check_quantisation(self, config: Settings) -> None:
        method = config.section("quantization_config").fields.get("quant_method")
        self.has_mxfp4_experts = method == "mxfp4"
        if not self.has_mxfp4_experts:
            super()._check_quantisation(config)

    def _feed_forward_length(self) -> int:
        return self._experts.inner

    def _metadata(self) -> Metadata:
        return self._attention.metadata() | self._experts.metadata() | self._own

    def _layer(self, layer: Module, index: int) -> Iterator[TensorSpec]:
        hidden, inner = self.hidden, self._experts.inner
        attention, network = layer.child("self_attn"), layer.child("mlp")
        yield layer.norm("input_layernorm", "attn_norm", hidden)
        yield from self._attention.inputs(attention, bias=True)
        yield from self._attention.output(attention, bias=True)
        yield attention.f32("sinks", "attn_sinks.weight", (self._attention.heads,))
        yield layer.norm("post_attention_layernorm", "post_attention_norm", hidden)
        yield self._experts.router(network, "router.weight", hidden)
        yield network.f32("router.bias", "ffn_gate_inp.bias", (self._experts.count,))
        experts = network.child("experts")
        for parity, role in enumerate(("gate", "up")):  # Their outputs alternate.
            yield from self._projection(experts, "gate_up_proj", role, (inner, hidden), parity)
        yield from self._projection(experts, "down_proj", "down", (hidden, inner))

    def _projection(
        self,
        module: Module,
        name: str,
        role: str,
        shape: tuple[int, int],
        parity: int | None = None,
    ) -> Iterator[TensorSpec]:
        """The matrices and biases of all experts. `shape` is (outputs, inputs)."""
        count, (outputs, inputs) = self._experts.count, shape
        rows = (count, outputs if parity is None else 2 * outputs)
        if self.has_mxfp4_experts:
            scales = (*rows, inputs // MXFP4_BLOCK_ELEMENTS)
            blocks = (*scales, MXFP4_BLOCK_ELEMENTS // 2)
            parts = [module.part(f"{name}_blocks", blocks), module.part(f"{name}_scales", scales)]
        else:
            parts = [replace(module.part(name, (count, inputs, rows[1])), transposed=True)]
        parts = [replace(part, parity=parity) for part in parts]
        weight = module.joined(f"ffn_{role}_exps.weight", (count, *shape), *parts)
        yield replace(weight, is_mxfp4=self.has_mxfp4_experts)
        bias = replace(module.part(f"{name}_bias", rows), parity=parity)
        spec = module.joined(f"ffn_{role}_exps.bias", (count, outputs), bias)
        yield replace(spec, always_f32=True)
