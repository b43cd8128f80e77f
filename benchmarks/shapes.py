"""Random Q4_K_M weights in the shapes of real models. Speed depends on nothing else about them."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type


@dataclass(frozen=True)
class Shape:
    """A model whose embedding is also its output matrix."""

    architecture: str
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int

    @property
    def kv_bytes_per_token(self) -> int:
        return self.layers * self.kv_heads * self.head_size * 2 * 2


SHAPES = {
    "Llama-3.2-1B": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128_256),
    "Qwen3-0.6B": Shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151_936),
}


def _add_settings(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_block_count(shape.layers)
    writer.add_context_length(32768)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_rope_freq_base(500_000)
    writer.add_layer_norm_rms_eps(1e-5)


def _add_tokenizer(writer: gguf.GGUFWriter, donor: Path, size: int) -> None:
    """The donor's, filled up with tokens that no text has."""
    for key, field in gguf.GGUFReader(donor).fields.items():
        if not key.startswith("tokenizer."):
            continue
        value = field.contents()
        if key == gguf.Keys.Tokenizer.LIST:
            value += [f"<spare{index}>" for index in range(size - len(value))]
        elif key == gguf.Keys.Tokenizer.TOKEN_TYPE:
            value += [gguf.TokenType.NORMAL] * (size - len(value))
        writer.add_key_value(key, value, *field.types)


def _matrices(shape: Shape) -> dict[str, tuple[int, int, Type]]:
    """Q4_K_M has six bits for the output, and in half of the layers for two more matrices."""
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    matrices = {"token_embd": (shape.vocabulary, shape.width, Type.Q6_K)}
    eighth = shape.layers // 8
    for layer in range(shape.layers):
        finer = not eighth <= layer < 7 * shape.layers // 8 or (layer - eighth) % 3 == 2
        mixed = Type.Q6_K if finer else Type.Q4_K
        matrices |= {
            f"blk.{layer}.attn_q": (queries, shape.width, Type.Q4_K),
            f"blk.{layer}.attn_k": (keys, shape.width, Type.Q4_K),
            f"blk.{layer}.attn_v": (keys, shape.width, mixed),
            f"blk.{layer}.attn_output": (shape.width, queries, Type.Q4_K),
            f"blk.{layer}.ffn_gate": (shape.hidden, shape.width, Type.Q4_K),
            f"blk.{layer}.ffn_up": (shape.hidden, shape.width, Type.Q4_K),
            f"blk.{layer}.ffn_down": (shape.width, shape.hidden, mixed),
        }
    return matrices


def _norms(shape: Shape) -> dict[str, int]:
    sizes = {"attn_norm": shape.width, "ffn_norm": shape.width}
    if shape.architecture == "qwen3":
        sizes |= {"attn_q_norm": shape.head_size, "attn_k_norm": shape.head_size}
    return {"output_norm": shape.width} | {
        f"blk.{layer}.{name}": size for layer in range(shape.layers) for name, size in sizes.items()
    }


def generate(shape: Shape, tokenizer_donor: Path, path: Path) -> None:
    generator = np.random.default_rng(1)
    with closing(gguf.GGUFWriter(path, shape.architecture)) as writer:
        _add_settings(writer, shape)
        _add_tokenizer(writer, tokenizer_donor, shape.vocabulary)
        for name, size in _norms(shape).items():
            writer.add_tensor(f"{name}.weight", np.ones(size, np.float32))
        for name, (rows, columns, kind) in _matrices(shape).items():
            weights, size_bytes = gguf.GGML_QUANT_SIZES[kind]
            blocks = generator.integers(
                256, size=(rows, columns // weights, size_bytes), dtype="u1"
            )
            # Scales that centre the weights, and keep activations near 1.
            if kind == Type.Q4_K:
                blocks[..., :4] = np.array([1e-4, 7.5e-4], "<f2").view("u1")
            else:
                blocks[..., -2:] = np.array([2e-5], "<f2").view("u1")
            writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
