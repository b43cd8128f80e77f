"""Mamba and Mamba-2: a norm and a mixer in each layer, and no attention."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from kvkeep._jobs.convert.architecture import Architecture, Metadata
from kvkeep._jobs.convert.settings import Settings
from kvkeep._jobs.convert.state_space import Fields, Mamba2Mixer, MambaMixer, doubled_hidden
from kvkeep._jobs.convert.tensors import Module, TensorSpec

_FIELDS = Fields("state_size", "conv_kernel", "use_conv_bias", "use_bias", "n_groups")


class _PureRecurrent(Architecture):
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        "conv_kernel": 4,
        "expand": 2,
        "layer_norm_epsilon": 1e-5,
        # These models have no such limit, but a GGUF needs one.
        "max_position_embeddings": 1 << 20,
        "use_conv_bias": True,
    }
    EPSILON_FIELD = "layer_norm_epsilon"
    EMBEDDING_NAMES = ("backbone.embeddings.weight", "backbone.embedding.weight")
    LAST_NORM = ("norm_f", "output_norm")

    _mixer: MambaMixer | Mamba2Mixer

    def _feed_forward_length(self) -> int:
        return 0

    def _metadata(self) -> Metadata:
        # llama.cpp b9222 sizes Mamba-2's tensors by the count of attention heads.
        heads = self._mixer.heads if isinstance(self._mixer, Mamba2Mixer) else 0
        attention: Metadata = {"attention.head_count": heads, "attention.head_count_kv": 0}
        return attention | self._mixer.metadata()

    def _layer(self, layer: Module, index: int) -> Iterator[TensorSpec]:
        yield layer.norm("norm", "attn_norm", self.hidden)
        yield from self._mixer.tensors(layer.child("mixer"))


class Mamba(_PureRecurrent):
    MODEL_CLASSES = ("MambaForCausalLM", "MambaLMHeadModel")
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        **_PureRecurrent.DEFAULTS,
        "hidden_size": 768,
        "num_hidden_layers": 32,
        "state_size": 16,
        "tie_word_embeddings": True,
        "time_step_rank": "auto",
        "vocab_size": 50280,
    }
    name = "mamba"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        inner = doubled_hidden(config, "expand")
        config.require("intermediate_size", inner)
        self._mixer = MambaMixer.read(config, _FIELDS, inner, "time_step_rank")


class Mamba2(_PureRecurrent):
    MODEL_CLASSES = ("Mamba2ForCausalLM",)
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        **_PureRecurrent.DEFAULTS,
        "head_dim": 64,
        "hidden_size": 4096,
        "n_groups": 8,
        "num_heads": 128,
        "num_hidden_layers": 64,
        "state_size": 128,
        "vocab_size": 32768,
    }
    name = "mamba2"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        inner = doubled_hidden(config, "expand")
        self._mixer = Mamba2Mixer.read(config, _FIELDS, inner, "num_heads", "head_dim")
