"""Writes small random checkpoints, laid out as transformers saves them."""

import json

import numpy as np

LAYERS, HIDDEN, INNER, HEADS, KV_HEADS, VOCAB_SIZE = 2, 64, 96, 4, 2, 272
BOS, EOS, END_OF_TURN = 258, 259, 260
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _byte_alphabet():
    """The characters that stand for bytes in a byte-level vocabulary."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    return [chr(code) for code in [*printable, *range(256, 512 - len(printable))]]


def tokenizer():
    added = [("<s>", True), ("</s>", True), ("<eot>", True), ("<think>", False)]
    return {
        "added_tokens": [
            {"id": BOS + index, "content": text, "special": special}
            for index, (text, special) in enumerate(added)
        ],
        "normalizer": None,
        "pre_tokenizer": BYTE_LEVEL,
        "post_processor": None,
        "model": {
            "type": "BPE",
            "vocab": {text: i for i, text in enumerate([*_byte_alphabet(), "ab", "abc"])},
            "merges": [["a", "b"], "ab c"],  # Both spellings are in use.
        },
    }


def _shapes(config):
    family = config["model_type"]
    head_dim = config.get("head_dim", HIDDEN // HEADS)
    attention_bias = config.get("attention_bias", False)
    qkv_bias, mlp_bias = attention_bias or family == "qwen2", config.get("mlp_bias", False)
    modules = {
        "input_layernorm": ((HIDDEN,), False),
        "post_attention_layernorm": ((HIDDEN,), False),
        "self_attn.q_proj": ((HEADS * head_dim, HIDDEN), qkv_bias),
        "self_attn.k_proj": ((KV_HEADS * head_dim, HIDDEN), qkv_bias),
        "self_attn.v_proj": ((KV_HEADS * head_dim, HIDDEN), qkv_bias),
        "self_attn.o_proj": ((HIDDEN, HEADS * head_dim), attention_bias),
        "mlp.gate_proj": ((INNER, HIDDEN), mlp_bias),
        "mlp.up_proj": ((INNER, HIDDEN), mlp_bias),
        "mlp.down_proj": ((HIDDEN, INNER), mlp_bias),
    }
    if family == "qwen3":
        modules |= {f"self_attn.{name}_norm": ((head_dim,), False) for name in "qk"}
    shapes = {"model.embed_tokens.weight": (VOCAB_SIZE, HIDDEN), "model.norm.weight": (HIDDEN,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (VOCAB_SIZE, HIDDEN)
    for layer in range(LAYERS):
        for module, (shape, bias) in modules.items():
            shapes[f"model.layers.{layer}.{module}.weight"] = shape
            if bias:
                shapes[f"model.layers.{layer}.{module}.bias"] = shape[:1]
    return shapes


def _safetensors(tensors, dtype):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        if dtype == "BF16":
            stored = values.view(np.uint16)[..., 1::2].tobytes()
        else:
            stored = values.astype(np.float32 if dtype == "F32" else np.float16).tobytes()
        offsets = [len(data), len(data) + len(stored)]
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
        data += stored
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


class TinyCheckpoint:
    """Change `files` (JSON values, by name) or `tensors`, then call `save`."""

    def __init__(self, family="llama", **settings):
        self.config = {
            "model_type": family,
            "num_hidden_layers": LAYERS,
            "hidden_size": HIDDEN,
            "intermediate_size": INNER,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "vocab_size": VOCAB_SIZE,
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 512,
            **settings,
        }
        self.tokenizer = tokenizer()
        self.files = {
            "config.json": self.config,
            "tokenizer.json": self.tokenizer,
            "tokenizer_config.json": {
                "bos_token": "<s>",
                "eos_token": {"content": "</s>"},
                "chat_template": TEMPLATE,
            },
        }
        # Multiples of 1/256 are exact in all three stored types. RandomState's stream is frozen.
        random = np.random.RandomState(1)
        self.tensors = {
            name: (random.randint(-64, 64, shape) / 256 + 0.75 * ("norm" in name)).astype("f")
            for name, shape in _shapes(self.config).items()
        }

    def save(self, folder, dtype="BF16", shards=1):
        folder.mkdir(parents=True, exist_ok=True)
        files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
        if shards == 1:
            files = ["model.safetensors"]
        places = {name: files[i % shards] for i, name in enumerate(self.tensors)}
        for file in files:
            tensors = {name: self.tensors[name] for name in places if places[name] == file}
            (folder / file).write_bytes(_safetensors(tensors, dtype))
        index = {"model.safetensors.index.json": {"weight_map": places}} if shards > 1 else {}
        for name, value in (self.files | index).items():
            (folder / name).write_text(json.dumps(value))
        return folder
