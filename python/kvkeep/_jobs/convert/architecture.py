"""What all families share: embeddings, a stack of layers, a last norm and a head."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

import gguf

from kvkeep._jobs.convert.rope import Rope
from kvkeep._jobs.convert.settings import Settings
from kvkeep._jobs.convert.tensors import Module, TensorSpec
from kvkeep.errors import ModelError

HEAD = "lm_head.weight"
_MAX_LAYERS = 512  # llama.cpp's limit.

# GGUF's keys, without the architecture's name ahead. A list has a value for each layer.
Metadata = dict[str, bool | int | float | list[int] | list[float]]


class Architecture(ABC):
    """A model's shape, as config.json gives it, and the tensors that the shape implies.

    A constructor refuses every setting that llama.cpp's graph for the family cannot honour, and
    every shape at which llama.cpp would abort.
    """

    MODEL_CLASSES: ClassVar[tuple[str, ...]]
    DEFAULTS: ClassVar[Mapping[str, object]]  # transformers' values for fields that are left out.
    ACTIVATION: ClassVar[tuple[str, str]] = ("hidden_act", "silu")  # The field, and its value.
    EPSILON_FIELD: ClassVar[str] = "rms_norm_eps"
    # The embeddings' names, the published one first. The layers are under the same root.
    EMBEDDING_NAMES: ClassVar[tuple[str, ...]] = ("model.embed_tokens.weight",)
    LAST_NORM: ClassVar[tuple[str, str]] = ("norm", "output_norm")  # In transformers, and in GGUF.
    UNUSED_PREFIXES: ClassVar[tuple[str, ...]] = ()  # Of tensors that transformers passes over too.

    name: str  # GGUF's `general.architecture`.
    rope: Rope | None = None
    notice = ""  # What the user should know of the result.
    is_text_part = False  # Of a multimodal checkpoint.
    has_mxfp4_experts = False

    def __init__(self, config: Settings) -> None:
        """`config` has `DEFAULTS` filled in."""
        classes = config.get("architectures", list, [self.MODEL_CLASSES[0]])
        if len(classes) != 1 or classes[0] not in self.MODEL_CLASSES:
            raise config.unsupported("architectures")
        config.require(*self.ACTIVATION)
        self._check_quantisation(config)
        config.require("use_sliding_window", False)
        config.require("rope_interleaved", False)
        config.require("is_causal", True)
        config.require("per_layer_config", {})
        config.require("configuration_files", [])  # Other configs, by transformers' version.
        self.config = config
        self.layers = self._count_layers()
        if self.layers > _MAX_LAYERS:
            raise ModelError(f"the model has {self.layers} layers; a GGUF holds {_MAX_LAYERS}")
        self.hidden = config.positive("hidden_size", int)
        self.vocab_size = config.positive("vocab_size", int)
        self.norm_epsilon = config.positive(self.EPSILON_FIELD, float)
        self.context_length = config.positive("max_position_embeddings", int)
        self.tied = config.get("tie_word_embeddings", bool, False)
        # For multipliers that the graph lacks. The embeddings' one goes into the head as well, so
        # that the two can still be tied, and the last norm undoes that.
        self.embedding_scale = self.logit_scale = 1.0

    def write(self, writer: gguf.GGUFWriter) -> None:
        metadata: Metadata = {
            "block_count": self.layers,
            "embedding_length": self.hidden,
            "feed_forward_length": self._feed_forward_length(),
            "vocab_size": self.vocab_size,
            "attention.layer_norm_rms_epsilon": self.norm_epsilon,
        }
        for name, value in (metadata | self._metadata()).items():
            key = f"{self.name}.{name}"
            if isinstance(value, list):
                writer.add_array(key, value)
            elif isinstance(value, bool):
                writer.add_bool(key, value)
            elif isinstance(value, int):
                writer.add_uint32(key, value)
            else:
                writer.add_float32(key, value)
        if self.rope:
            self.rope.write(writer)
        else:
            writer.add_context_length(self.context_length)

    def embedding_name(self, stored: Container[str]) -> str:
        return Module(stored).spelling(*self.EMBEDDING_NAMES)

    def tensors(self, stored: Container[str]) -> Iterator[TensorSpec]:
        """With the head last, even if it is tied. `stored` has the checkpoint's tensors' names."""
        top, shape = Module(stored), (self.vocab_size, self.hidden)
        embedding = self.embedding_name(stored)
        root = top.child(embedding.partition(".")[0])
        yield top.tensor(embedding, "token_embd.weight", shape, self.embedding_scale)
        for index in range(self.layers):
            yield from self._layer(root.child(f"layers.{index}", f"blk.{index}."), index)
        name, gguf_name = self.LAST_NORM
        scale = self.logit_scale / self.embedding_scale
        yield root.tensor(f"{name}.weight", f"{gguf_name}.weight", (self.hidden,), scale)
        yield top.tensor(HEAD, "output.weight", shape, self.embedding_scale)

    def _check_quantisation(self, config: Settings) -> None:
        if "quantization_config" in config:
            section = config.section("quantization_config")
            method = section.get("quant_method", str, "unknown method")
            raise ModelError(f"the checkpoint is quantised ({method}); use the original or a GGUF")

    def _count_layers(self) -> int:
        return self.config.positive("num_hidden_layers", int)

    def _attention_layers(self, field: str, *others: str) -> list[bool]:
        """Which layers attend, from a list of layer types. `others` name the other type."""
        kinds = self.config.get(field, list)
        if len(kinds) != self.layers:
            raise self.config.unsupported(field, f"`num_hidden_layers` is {self.layers}")
        attention = ("full_attention", "attention")
        for kind in kinds:
            if kind not in attention + others:
                raise self.config.unsupported(field, f"it has a layer of type {kind!r}")
        return [kind in attention for kind in kinds]

    def _at(self, interval: int) -> list[bool]:
        """True for the last of every so many layers."""
        return [(index + 1) % interval == 0 for index in range(self.layers)]

    def _full_attention_interval(self, *others: str) -> int:
        """From `layer_types`."""
        attends = self._attention_layers("layer_types", *others)
        interval = [*attends, True].index(True) + 1
        if attends != self._at(interval):
            raise self.config.unsupported(
                "layer_types", "full attention must come at even intervals"
            )
        return interval

    def _window_metadata(self, interval_field: str, interval: int) -> Metadata:
        """For layers with a sliding window, between which full ones come at an interval."""
        if "layer_types" in self.config:
            interval_field = "layer_types"
            interval = self._full_attention_interval("sliding_attention")
        if interval > self.layers:
            raise self.config.unsupported(interval_field, "some layer must have full attention")
        return {
            "attention.sliding_window": self.config.positive("sliding_window", int),
            "attention.sliding_window_pattern": interval,
        }

    def _end_context_at_window(self, rope: Rope) -> Rope:
        """For a graph that has no sliding window, and so is right only until one would slide."""
        window = self.config.positive("sliding_window", int, rope.context_length)
        if window >= rope.context_length:
            return rope
        self.notice = (
            f"The context is {window} tokens, and not {rope.context_length}: llama.cpp lacks this "
            "family's sliding window"
        )
        return replace(rope, context_length=window)

    def _require_hybrid(self, field: str, attends: Iterable[bool]) -> None:
        """llama.cpp aborts if a hybrid's graph leaves one of its two caches unused."""
        if len(set(attends)) < 2:
            reason = f"its {self.layers} layers must include attention and a recurrent one"
            raise self.config.unsupported(field, reason)

    @abstractmethod
    def _feed_forward_length(self) -> int | list[int]: ...

    @abstractmethod
    def _metadata(self) -> Metadata:
        """What the family adds to that of `write`."""

    @abstractmethod
    def _layer(self, layer: Module, index: int) -> Iterator[TensorSpec]: ...
