"""A model's shape, as config.json gives it, and the tensors that the shape implies."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf

from kvkeep._jobs.convert.rope import Rope
from kvkeep._jobs.convert.settings import Settings
from kvkeep.errors import ModelError

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

# The keys are both transformers' `model_type` and GGUF's `general.architecture`.
_MODEL_CLASSES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# What transformers takes for a field that config.json leaves out.
_COMMON_DEFAULTS = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
}
_QWEN_DEFAULTS = _COMMON_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
}
_DEFAULTS = {
    "llama": _COMMON_DEFAULTS
    | {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
}


def read_config(folder: Path) -> Settings:
    config = Settings.read(folder / "config.json")
    return Settings(config.origin, _DEFAULTS[_family(config)] | config.fields)


@dataclass(frozen=True)
class TensorSpec:
    checkpoint_name: str
    gguf_name: str
    shape: tuple[int, ...]
    # transformers rotates dimension i of a head with i + head_dim / 2. llama.cpp's Llama graph
    # rotates neighbours, so the rows of each query and key head must be interleaved for it.
    interleave_heads: bool = False


class Architecture:
    def __init__(self, config: Settings) -> None:
        """`config` is from `read_config`."""
        self.name = config.get("model_type", str)
        self.layers = config.positive("num_hidden_layers", int)
        self.hidden = config.positive("hidden_size", int)
        self.feed_forward = config.positive("intermediate_size", int)
        self.vocab_size = config.positive("vocab_size", int)
        self.norm_epsilon = config.positive("rms_norm_eps", float)
        self.heads = config.positive("num_attention_heads", int)
        self.kv_heads = config.positive("num_key_value_heads", int, self.heads)
        self.head_dim = config.positive("head_dim", int, self.hidden // self.heads)
        self.tied = config.get("tie_word_embeddings", bool, False)
        self.attention_bias = self.name == "llama" and config.get("attention_bias", bool, False)
        self.mlp_bias = self.name == "llama" and config.get("mlp_bias", bool, False)
        if self.heads % self.kv_heads:
            raise config.unsupported("num_key_value_heads")
        # llama.cpp's Qwen2 graph has no head size of its own.
        if self.head_dim % 2 or (
            self.name == "qwen2" and self.head_dim * self.heads != self.hidden
        ):
            raise config.unsupported("head_dim")
        self.rope = Rope.read(config, self.head_dim)

    def write(self, writer: gguf.GGUFWriter) -> None:
        writer.add_block_count(self.layers)
        writer.add_embedding_length(self.hidden)
        writer.add_feed_forward_length(self.feed_forward)
        writer.add_vocab_size(self.vocab_size)
        writer.add_layer_norm_rms_eps(self.norm_epsilon)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_dim)
        writer.add_value_length(self.head_dim)
        self.rope.write(writer)

    def tensors(self) -> Iterator[TensorSpec]:
        """With the head, even if it is tied."""
        yield TensorSpec(EMBEDDING, "token_embd.weight", (self.vocab_size, self.hidden))
        for layer in range(self.layers):
            yield from self._layer_tensors(layer)
        yield TensorSpec("model.norm.weight", "output_norm.weight", (self.hidden,))
        yield TensorSpec(HEAD, "output.weight", (self.vocab_size, self.hidden))

    def _layer_tensors(self, layer: int) -> Iterator[TensorSpec]:
        hidden, inner = self.hidden, self.feed_forward
        q_width, kv_width = self.heads * self.head_dim, self.kv_heads * self.head_dim
        qkv_bias = self.attention_bias or self.name == "qwen2"
        modules: list[tuple[str, str, tuple[int, ...], bool]] = [
            ("input_layernorm", "attn_norm", (hidden,), False),
            ("self_attn.q_proj", "attn_q", (q_width, hidden), qkv_bias),
            ("self_attn.k_proj", "attn_k", (kv_width, hidden), qkv_bias),
            ("self_attn.v_proj", "attn_v", (kv_width, hidden), qkv_bias),
            ("self_attn.o_proj", "attn_output", (hidden, q_width), self.attention_bias),
            ("post_attention_layernorm", "ffn_norm", (hidden,), False),
            ("mlp.gate_proj", "ffn_gate", (inner, hidden), self.mlp_bias),
            ("mlp.up_proj", "ffn_up", (inner, hidden), self.mlp_bias),
            ("mlp.down_proj", "ffn_down", (hidden, inner), self.mlp_bias),
        ]
        if self.name == "qwen3":
            modules.append(("self_attn.q_norm", "attn_q_norm", (self.head_dim,), False))
            modules.append(("self_attn.k_norm", "attn_k_norm", (self.head_dim,), False))
        for module, gguf_module, shape, has_bias in modules:
            source, target = f"model.layers.{layer}.{module}", f"blk.{layer}.{gguf_module}"
            interleave = self.name == "llama" and gguf_module in ("attn_q", "attn_k")
            yield TensorSpec(f"{source}.weight", f"{target}.weight", shape, interleave)
            if has_bias:
                yield TensorSpec(f"{source}.bias", f"{target}.bias", shape[:1], interleave)


def _family(config: Settings) -> str:
    """The model's family, once it is known to use nothing that llama.cpp's graph for it lacks."""
    name = config.get("model_type", str)
    if name not in _MODEL_CLASSES:
        raise ModelError(
            f"cannot convert a {name!r} checkpoint, only {', '.join(_MODEL_CLASSES)}; "
            "use a GGUF file or repository of the model"
        )
    if "quantization_config" in config:
        method = config.section("quantization_config").get("quant_method", str, "unknown method")
        raise ModelError(f"the checkpoint is quantised ({method}); use the original or a GGUF")
    config.require("architectures", [_MODEL_CLASSES[name]])
    config.require("hidden_act", "silu")
    config.require("use_sliding_window", False)
    config.require("rope_interleaved", False)
    config.require("is_causal", True)
    config.require("per_layer_config", {})
    config.require("configuration_files", [])  # Other configs, by transformers' version.
    if any(kind != "full_attention" for kind in config.get("layer_types", list, [])):
        raise config.unsupported("layer_types")
    if name == "qwen3":
        config.require("attention_bias", False)
    return name
