"""Mistral, which is Llama with an optional sliding window, and Ministral 3."""

from collections.abc import Mapping
from typing import ClassVar

from kvkeep._jobs.convert.architecture import Metadata
from kvkeep._jobs.convert.families.llama import Llama
from kvkeep._jobs.convert.rope import Rope, rope_settings


class Mistral(Llama):
    MODEL_CLASSES: ClassVar[tuple[str, ...]] = ("MistralForCausalLM", "MinistralForCausalLM")
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        **Llama.DEFAULTS,
        "intermediate_size": 14336,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    BIAS_FIELDS = ()
    LAYER_TYPES = ("full_attention", "sliding_attention")

    def _read_rope(self) -> Rope:
        return self._end_context_at_window(super()._read_rope())


class Ministral3(Mistral):
    """Its queries grow with their position, in steps of the original context."""

    MODEL_CLASSES = ("Ministral3ForCausalLM",)
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        **Mistral.DEFAULTS,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "num_hidden_layers": 34,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "vocab_size": 131072,
    }
    name = "mistral3"

    def _read_rope(self) -> Rope:
        settings = rope_settings(self.config)
        handled = ("mscale", "mscale_all_dim")
        rope = Rope.read(self.config, self._attention.head_dim, handled=handled)
        if rope.original_context_length is None:
            raise settings.unsupported(settings.spelling("type", "rope_type"), "it must be yarn")
        settings.require("mscale", 1)
        self._scales = {"attention.temperature_scale": settings.get("llama_4_scaling_beta", float)}
        if all(name in settings for name in handled):  # transformers ignores one alone.
            self._scales["rope.scaling.yarn_log_multiplier"] = settings.get("mscale_all_dim", float)
        return self._end_context_at_window(rope)

    def _metadata(self) -> Metadata:
        return {**super()._metadata(), **self._scales}
