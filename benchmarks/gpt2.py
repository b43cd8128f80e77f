"""Converts GPT-2, which `kvkeep pull` does not, to a GGUF file with F16 weights."""

import argparse
import re
import sys
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))

from kvkeep._jobs.convert.safetensors import read_tensors
from kvkeep._jobs.convert.settings import Settings
from kvkeep._jobs.convert.tokenizer import Tokenizer

REPOSITORY = "openai-community/gpt2"
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
MODULES = {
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


def convert(target: Path) -> None:
    folder = Path(snapshot_download(REPOSITORY, allow_patterns=FILES))
    config = Settings.read(folder / "config.json")
    with closing(gguf.GGUFWriter(target, "gpt2")) as writer:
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
            writer.add_tensor(f"{prefix}{MODULES[module]}.{part}", values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    convert(parser.parse_args().target)


if __name__ == "__main__":
    main()
