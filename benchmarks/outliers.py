"""Plants a few huge key channels in a GGUF model, without changing the function that it computes.

In every head, the two slowest RoPE pairs of the keys are multiplied by 16, and those of the queries
divided by 16. Such channels are what wrecks 4-bit KV on some real models.
"""

import argparse
import shutil
from pathlib import Path

import gguf

FACTOR = 16
CHANNELS = 4  # In a `llama` GGUF a pair is two neighbours, and the slowest pairs come last.


def plant(source: Path, target: Path) -> None:
    """`source` is a `llama` model with F16 or F32 weights and no attention biases."""
    fields = gguf.GGUFReader(source).fields
    if fields["general.architecture"].contents() != "llama":
        raise ValueError(f"{source} is not a llama model")
    shutil.copyfile(source, target)
    for tensor in gguf.GGUFReader(target, "r+").tensors:
        if tensor.name.endswith("attn_k.weight"):
            heads, factor = fields["llama.attention.head_count_kv"].contents(), float(FACTOR)
        elif tensor.name.endswith("attn_q.weight"):
            heads, factor = fields["llama.attention.head_count"].contents(), 1 / FACTOR
        else:
            continue
        if tensor.data.dtype.kind != "f":
            target.unlink()
            raise ValueError(f"{source} has {tensor.tensor_type.name} weights, not F16 or F32")
        tensor.data.reshape(heads, -1, tensor.data.shape[-1])[:, -CHANNELS:] *= factor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    flags = parser.parse_args()
    plant(flags.source, flags.target)


if __name__ == "__main__":
    main()
