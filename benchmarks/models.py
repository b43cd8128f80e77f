"""Models that are made for a benchmark, as GGUF files."""

import contextlib
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from huggingface_hub import snapshot_download

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))

from kvkeep._jobs.convert.safetensors import read_tensors
from kvkeep._jobs.convert.settings import Settings
from kvkeep._jobs.convert.tokenizer import Tokenizer

GPT2 = "openai-community/gpt2"
GPT2_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
GPT2_MODULES = {
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_f": "output_norm",
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
OUTLIER_FACTOR = 16.0
OUTLIER_CHANNELS = 4  # In a `llama` GGUF a pair is two neighbours, and the slowest come last.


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


@dataclass(frozen=True)
class HybridShape(Shape):
    """Its other layers are Mamba-2 with one group, or with no `state_size` short convolutions."""

    attention_layers: tuple[int, ...]
    kernel: int
    state_heads: int = 0
    state_size: int = 0

    @property
    def kv_bytes_per_token(self) -> int:
        return super().kv_bytes_per_token // self.layers * len(self.attention_layers)


SHAPES = {
    "Llama-3.2-1B": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128_256),
    "Qwen3-0.6B": Shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151_936),
    "LFM2-350M": HybridShape("lfm2", 16, 1024, 4608, 16, 8, 64, 65_536, (2, 5, 8, 10, 12, 14), 3),
    "Granite-4.0-H-350M": HybridShape(
        "granitehybrid", 32, 768, 2048, 12, 4, 64, 100_352, (10, 13, 17, 27), 4, 48, 128
    ),
}


@contextlib.contextmanager
def _writing(path: Path, architecture: str) -> Iterator[gguf.GGUFWriter]:
    with contextlib.closing(gguf.GGUFWriter(path, architecture)) as writer:
        yield writer
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _add_settings(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_block_count(shape.layers)
    writer.add_context_length(32768)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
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
    """Random Q4_K_M weights in a real model's shape. Speed depends on nothing else about them."""
    generator = np.random.default_rng(1)
    with _writing(path, shape.architecture) as writer:
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
        writer.add_head_count_kv(shape.kv_heads)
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


def _hybrid_layer(shape: HybridShape, layer: int) -> dict[str, tuple[int, ...]]:
    width, hidden = shape.width, shape.hidden
    tensors: dict[str, tuple[int, ...]] = {
        "attn_norm.weight": (width,),
        "ffn_norm.weight": (width,),
        "ffn_gate.weight": (hidden, width),
        "ffn_up.weight": (hidden, width),
        "ffn_down.weight": (width, hidden),
    }
    if layer in shape.attention_layers:
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        if shape.architecture == "lfm2":
            tensors |= {f"attn_{part}_norm.weight": (shape.head_size,) for part in "qk"}
        return tensors | {
            "attn_q.weight": (queries, width),
            "attn_k.weight": (keys, width),
            "attn_v.weight": (keys, width),
            "attn_output.weight": (width, queries),
        }
    if shape.state_size == 0:
        return tensors | {
            "shortconv.in_proj.weight": (3 * width, width),
            "shortconv.conv.weight": (width, shape.kernel),
            "shortconv.out_proj.weight": (width, width),
        }
    inner, heads = 2 * width, shape.state_heads
    channels = inner + 2 * shape.state_size
    return tensors | {
        "ssm_in.weight": (inner + channels + heads, width),
        "ssm_conv1d.weight": (channels, shape.kernel),
        "ssm_conv1d.bias": (channels,),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads, 1),
        "ssm_d": (heads, 1),
        "ssm_norm.weight": (1, inner),
        "ssm_out.weight": (width, inner),
    }


def _add_state_settings(writer: gguf.GGUFWriter, shape: HybridShape) -> None:
    attends = [layer in shape.attention_layers for layer in range(shape.layers)]
    writer.add_head_count_kv([shape.kv_heads * flag for flag in attends])
    if shape.state_size == 0:
        writer.add_uint32(f"{shape.architecture}.shortconv.l_cache", shape.kernel)
        return
    writer.add_ssm_conv_kernel(shape.kernel)
    writer.add_ssm_inner_size(2 * shape.width)
    writer.add_ssm_state_size(shape.state_size)
    writer.add_ssm_time_step_rank(shape.state_heads)
    writer.add_uint32(f"{shape.architecture}.ssm.group_count", 1)
    writer.add_rope_scaling_finetuned(False)  # Granite's switch for RoPE.
    for name, scale in {"embedding": 12, "residual": 0.25, "logit": 3}.items():
        writer.add_float32(f"{shape.architecture}.{name}_scale", scale)


def generate_hybrid(shape: HybridShape, tokenizer_donor: Path, path: Path) -> None:
    """Random Q8_0 weights in a real hybrid's shape."""
    generator = np.random.default_rng(1)
    last_norm = "token_embd_norm" if shape.architecture == "lfm2" else "output_norm"
    tensors: dict[str, tuple[int, ...]] = {
        "token_embd.weight": (shape.vocabulary, shape.width),
        f"{last_norm}.weight": (shape.width,),
    }
    for layer in range(shape.layers):
        tensors |= {f"blk.{layer}.{k}": size for k, size in _hybrid_layer(shape, layer).items()}
    with _writing(path, shape.architecture) as writer:
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
        _add_settings(writer, shape)
        _add_state_settings(writer, shape)
        _add_tokenizer(writer, tokenizer_donor, shape.vocabulary)
        weights, size_bytes = gguf.GGML_QUANT_SIZES[Type.Q8_0]
        for name, size in tensors.items():
            if len(size) == 1 or min(size) < weights:
                # Decay rates and time steps are of the order that Mamba-2 begins training with.
                mean = -4 if name.endswith(("ssm_a", "ssm_dt.bias")) else int("conv" not in name)
                writer.add_tensor(name, (mean + generator.uniform(-0.5, 0.5, size)).astype("f4"))
                continue
            rows, columns = size
            blocks = generator.integers(-127, 128, (rows, columns // weights, size_bytes), "i1")
            blocks[..., :2] = np.array([1 / (74 * columns**0.5)], "<f2").view("i1")
            writer.add_tensor(name, blocks.view("u1").reshape(rows, -1), raw_dtype=Type.Q8_0)


def convert_gpt2(target: Path) -> None:
    """With F16 weights. `kvkeep pull` does not convert GPT-2."""
    folder = Path(snapshot_download(GPT2, allow_patterns=GPT2_FILES))
    config = Settings.read(folder / "config.json")
    with _writing(target, "gpt2") as writer:
        writer.add_block_count(config.get("n_layer", int))
        writer.add_context_length(config.get("n_positions", int))
        writer.add_embedding_length(config.get("n_embd", int))
        writer.add_feed_forward_length(4 * config.get("n_embd", int))
        writer.add_head_count(config.get("n_head", int))
        writer.add_layer_norm_eps(config.get("layer_norm_epsilon", float))
        Tokenizer(folder, config).write(writer)
        for name, stored in read_tensors(folder, config).items():
            _, layer, module, part = re.split(r"^(?:h\.(\d+)\.)?(.+)\.(\w+)$", name)[:4]
            if module == "attn":  # The causal mask.
                continue
            values = np.concatenate(list(stored.chunks(1)))
            if values.ndim == 2 and module != "wpe":
                # A layer's matrices are stored with a row for each input.
                values = (values.T if layer else values).astype(np.float16, order="C")
            prefix = f"blk.{layer}." if layer else ""
            writer.add_tensor(f"{prefix}{GPT2_MODULES[module]}.{part}", values)


def plant_outliers(source: Path, target: Path) -> None:
    """Plants the huge key channels that wreck 4-bit KV on some real models.

    In every head, the two slowest RoPE pairs of the keys are multiplied by 16, and those of the
    queries divided by 16, so the model computes the same function. `source` is a `llama` model with
    F16 or F32 weights and no attention biases.
    """
    fields = gguf.GGUFReader(source).fields
    if fields["general.architecture"].contents() != "llama":
        raise ValueError(f"{source} is not a llama model")
    shutil.copyfile(source, target)
    for tensor in gguf.GGUFReader(target, "r+").tensors:
        if tensor.name.endswith("attn_k.weight"):
            heads, factor = fields["llama.attention.head_count_kv"].contents(), OUTLIER_FACTOR
        elif tensor.name.endswith("attn_q.weight"):
            heads, factor = fields["llama.attention.head_count"].contents(), 1 / OUTLIER_FACTOR
        else:
            continue
        if tensor.data.dtype.kind != "f":
            target.unlink()
            raise ValueError(f"{source} has {tensor.tensor_type.name} weights, not F16 or F32")
        tensor.data.reshape(heads, -1, tensor.data.shape[-1])[:, -OUTLIER_CHANNELS:] *= factor
