"""Checks a whole checkpoint, then streams it into a GGUF file."""

import sys
from collections.abc import Collection, Iterable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, LlamaFileType
from tqdm import tqdm

from kvkeep._jobs.convert import encoding, multimodal
from kvkeep._jobs.convert.architecture import HEAD, Architecture
from kvkeep._jobs.convert.families import read_architecture
from kvkeep._jobs.convert.generation import GenerationDefaults
from kvkeep._jobs.convert.safetensors import listed_tensors, read_tensors, weight_files
from kvkeep._jobs.convert.tensors import TensorSpec
from kvkeep._jobs.convert.tokenizer import Tokenizer
from kvkeep.errors import ModelError

# NVIDIA's FP8 and NVFP4 checkpoints have it, and often no word of that in config.json.
_MODELOPT_CONFIG = "hf_quant_config.json"
_WITHOUT_BEARING_ON_KV = ("general.sampling.", "tokenizer.", "kvkeep.")
_NAMED_TEMPLATES = ("tokenizer.chat_template.", "tokenizer.chat_templates")
_OF_VERSION_1 = {
    "tokenizer.chat_template",
    *(f"tokenizer.ggml.{name}" for name in ("model", "pre", "tokens", "token_type")),
    *(f"tokenizer.ggml.{name}" for name in ("scores", "merges")),
    *(f"tokenizer.ggml.add_{name}" for name in ("space_prefix", "bos_token", "eos_token")),
    *(f"tokenizer.ggml.{x}_token_id" for x in ("bos", "unknown", "padding", "eos", "eot", "eom")),
}


def file_type(weight_type: str) -> LlamaFileType:
    return LlamaFileType["ALL_F32" if weight_type == "F32" else f"MOSTLY_{weight_type}"]


class Description(NamedTuple):
    """What a checkpoint's small files tell."""

    architecture: Architecture
    weight_files: list[str]
    lists_head: bool

    def size_bytes(self, weight_type: str) -> int:
        """Of the tensors that `Checkpoint.write_gguf` would write. A head that is stored counts,
        whatever config.json says: only its values show whether it is a copy of the embedding."""
        specs = list(self.architecture.tensors(()))
        has_head = self.lists_head or not self.architecture.tied
        return sum(
            encoding.size_bytes(spec.shape, encoding.tensor_type(spec, weight_type))
            for spec in (specs if has_head else specs[:-1])
        )


def check_description(folder: Path, files: Collection[str]) -> Description:
    """Refuses an unsupported model from its small files alone, before its weights are fetched."""
    architecture = read_architecture(folder)
    config = architecture.config
    if _MODELOPT_CONFIG in files:
        raise ModelError(
            f"the checkpoint is quantised ({_MODELOPT_CONFIG}); use the original or a GGUF"
        )
    Tokenizer(folder, config)
    GenerationDefaults(folder, config)
    weights = weight_files(folder, config, files)
    lists_head = any(name.endswith(HEAD) for name in listed_tensors(folder, config, files))
    return Description(architecture, weights, lists_head)


class Checkpoint:
    def __init__(self, folder: Path, weights: Iterable[Path] | None = None) -> None:
        """`weights` are its `weight_files`, if they are not in `folder`."""
        self._architecture = read_architecture(folder)
        config = self._architecture.config
        self._stored = read_tensors(folder, config, weights)
        if self._architecture.is_text_part:
            self._stored = multimodal.text_tensors(self._stored)
        self._embedding = self._architecture.embedding_name(self._stored)
        self._specs = self._checked_tensors()
        self._tokenizer = Tokenizer(folder, config)
        self._generation = GenerationDefaults(folder, config)
        self._has_template_files = any(folder.glob("additional_chat_templates/*.jinja"))

    @property
    def stored_type(self) -> str:
        return self._stored[self._embedding].dtype

    def write_gguf(self, path: Path, name: str, weight_type: str) -> None:
        """`weight_type` is F32, F16, BF16 or Q8_0."""
        plan = [(spec, encoding.tensor_type(spec, weight_type)) for spec in self._specs]
        rope = self._architecture.rope
        divisors = rope.divisors if rope else {}
        if self._architecture.notice:
            print(self._architecture.notice, file=sys.stderr)
        with closing(gguf.GGUFWriter(path, self._architecture.name)) as writer:
            self._write_metadata(writer, name, weight_type)
            for tensor, values in divisors.items():
                _declare(writer, tensor, values.shape, GGMLQuantizationType.F32)
            total_bytes = sum(_declare(writer, s.gguf_name, s.shape, kind) for s, kind in plan)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()

        # GGUFWriter takes only whole tensors, and one of those can be gigabytes.
        progress = tqdm(desc=f"Converting {name}", total=total_bytes, unit="B", unit_scale=True)
        with progress, path.open("ab") as file:
            writer.write_padding(file, file.tell())
            for values in divisors.values():
                writer.write_padding(file, file.write(values.tobytes()))
            for spec, kind in plan:
                for chunk in encoding.encode(spec, kind, self._stored):
                    progress.update(file.write(chunk.tobytes()))
                writer.write_padding(file, file.tell())

    def _checked_tensors(self) -> list[TensorSpec]:
        """As in transformers, either of a tied pair stands in for the other, and a pair that is
        stored with different values is not tied."""
        stored, tied, embedding = self._stored, self._architecture.tied, self._embedding
        if tied and (either := stored.get(embedding) or stored.get(HEAD)):
            stored.setdefault(embedding, either)
            stored.setdefault(HEAD, either)
        specs, unused = [], set(stored)
        for spec in self._architecture.tensors(stored):
            for part in spec.parts:
                if part.name not in stored:
                    raise ModelError(f"the checkpoint has no tensor {part.name}")
                stored[part.name].check(part.name, part.stored_shape, is_mxfp4=spec.is_mxfp4)
                unused.discard(part.name)
            specs.append(spec)
        for name in sorted(unused):
            follows_from_config = name.endswith("rotary_emb.inv_freq")
            if not follows_from_config and not name.startswith(self._architecture.UNUSED_PREFIXES):
                raise ModelError(f"tensor {name} has no place in the model that config.json gives")
        return specs[:-1] if tied and stored[HEAD].equals(stored[embedding]) else specs

    def _write_metadata(self, writer: gguf.GGUFWriter, name: str, weight_type: str) -> None:
        writer.add_type(gguf.GGUFType.MODEL)
        writer.add_name(name)
        writer.add_file_type(file_type(weight_type))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self._architecture.write(writer)
        self._tokenizer.write(writer)
        # gguf lists them in the order of a set, which differs from one process to the next.
        if names := writer.kv_data[0].get(gguf.Keys.Tokenizer.CHAT_TEMPLATES):
            names.value.sort()
        self._generation.write(writer)
        _mark_added_keys(writer, has_template_files=self._has_template_files)


def _declare(
    writer: gguf.GGUFWriter, name: str, shape: tuple[int, ...], kind: GGMLQuantizationType
) -> int:
    """Adds a tensor to the file's table, and returns its size in bytes."""
    size_bytes = encoding.size_bytes(shape, kind)
    writer.add_tensor_info(name, shape, np.dtype(np.float32), size_bytes, raw_dtype=kind)
    return size_bytes


def _mark_added_keys(writer: gguf.GGUFWriter, *, has_template_files: bool) -> None:
    """Lists the metadata that the file's digest leaves out (src/server/llama/file_digest.h).

    Conversions of version 1 lack these keys, none of which bears on KV. So a model has the same
    digest in both, and keeps its stored blocks. Version 1 had named templates from
    tokenizer_config.json, and none from their own files.
    """
    added = [
        key
        for key in writer.kv_data[0]
        if key.startswith(_WITHOUT_BEARING_ON_KV)
        and key not in _OF_VERSION_1
        and (has_template_files or not key.startswith(_NAMED_TEMPLATES))
    ]
    if added:
        writer.add_array("kvkeep.added_keys", added)
