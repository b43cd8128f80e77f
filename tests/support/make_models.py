"""Writes small GGUF models with seeded random weights: make_models.py FOLDER."""

import argparse
import itertools
import string
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

HEADS = 4
HEAD_SIZE = 32
EXPERTS = 4
WINDOW = 24
MXFP4 = 39  # A type that the gguf package may not know.
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def byte_symbols() -> list[str]:
    """Byte-level BPE writes printable bytes as themselves and the rest from U+0100 on."""
    spare = itertools.count(0x100)
    return [chr(b if chr(b).isprintable() and b != ord(" ") else next(spare)) for b in range(256)]


BYTES = byte_symbols()
MERGES = [
    *itertools.product([*string.ascii_lowercase, BYTES[ord(" ")]], string.ascii_lowercase),
    *itertools.product(string.digits, repeat=2),
]
TOKENS = BYTES + ["".join(pair) for pair in MERGES] + SPECIAL_TOKENS


class Builder:
    """One model. Shapes are NumPy's: the last dimension is a product's input."""

    def __init__(self, path, arch, *, types=(Type.F16,), width=128, hidden=160, split=0):
        self.writer = gguf.GGUFWriter(path, arch, split_max_tensors=split)
        self.random = np.random.Generator(np.random.PCG64(1))
        self.types = itertools.cycle(types)
        self.width = width
        self.hidden = hidden

    def begin(
        self,
        *,
        layers=2,
        kv_heads=2,
        context=8192,
        tied=False,
        last_norm="output_norm",
        **tokenizer,
    ):
        """Adds what every model has, and returns the prefixes of its layers' tensor names."""
        self.kv_heads = kv_heads
        self.writer.add_block_count(layers)
        self.writer.add_context_length(context)
        self.writer.add_embedding_length(self.width)
        self.writer.add_feed_forward_length(self.hidden)
        self.writer.add_head_count(HEADS)
        self.writer.add_head_count_kv(kv_heads)
        self.writer.add_layer_norm_eps(1e-5)
        self.writer.add_layer_norm_rms_eps(1e-5)
        self.tokenizer(**tokenizer)
        self.matrix("token_embd", len(TOKENS), self.width, gain=2 if tied else self.width**0.5)
        self.norm(last_norm)
        if not tied:
            self.matrix("output", len(TOKENS), self.width, gain=3)
        return [f"blk.{layer}." for layer in range(layers)]

    def sentencepiece(self):
        """Adds BOS and a leading space. One token spans a space."""
        kinds = gguf.TokenType
        pieces = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
        pieces |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
        singles = ["▁", *string.ascii_lowercase]
        pairs = ["▁▁", ",▁", "▁the", *(a + b for a in singles for b in string.ascii_lowercase)]
        pieces |= dict.fromkeys([",", *singles, *pairs], kinds.NORMAL)
        pieces |= {f"▁{number}": kinds.NORMAL for number in range(len(TOKENS) - len(pieces))}
        self.writer.add_tokenizer_model("llama")
        self.writer.add_token_list(list(pieces))
        self.writer.add_token_types(list(pieces.values()))
        self.writer.add_add_bos_token(True)

    def tokenizer(self, pre="gpt-2", add_bos=False):
        if pre == "sentencepiece":
            self.sentencepiece()
            return
        self.writer.add_tokenizer_model("gpt2")
        self.writer.add_tokenizer_pre(pre)
        self.writer.add_token_list(TOKENS)
        self.writer.add_token_merges([" ".join(pair) for pair in MERGES])
        kinds = gguf.TokenType
        self.writer.add_token_types(
            [kinds.CONTROL if token in SPECIAL_TOKENS else kinds.NORMAL for token in TOKENS]
        )
        self.writer.add_bos_token_id(TOKENS.index("<|endoftext|>"))
        self.writer.add_eos_token_id(TOKENS.index("<|im_end|>"))
        self.writer.add_add_bos_token(add_bos)
        self.writer.add_chat_template(CHATML)

    def noise(self, shape, deviation):
        # Uniform, because that takes no function of libm and so is the same on every machine.
        return ((self.random.random(shape) - 0.5) * 12**0.5 * deviation).astype(np.float32)

    def vector(self, name, *shape, mean=0.0, deviation=0.1):
        self.writer.add_tensor(name, self.noise(shape, deviation) + np.float32(mean))

    def norm(self, name, size=None):
        self.vector(f"{name}.weight", size or self.width, mean=1)

    def matrix(self, name, *shape, gain=1.0, bias=False):
        kind = next(self.types)
        if kind != MXFP4 and shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = Type.Q5_0  # Rows too short for a K-quant get a type with smaller blocks.
        deviation = gain / shape[-1] ** 0.5
        if kind == MXFP4:
            data = self.mxfp4(shape, deviation)
        elif kind in (Type.Q4_K, Type.Q5_K, Type.Q6_K):
            data = self.k_quant(kind, shape, deviation)
        else:
            data = gguf.quantize(self.noise(shape, deviation), kind)
        raw_shape = shape if kind == MXFP4 else None
        self.writer.add_tensor(f"{name}.weight", data, raw_shape, kind)
        if bias:
            self.vector(f"{name}.bias", *shape[:-1])

    def mxfp4(self, shape, deviation):
        """Random codes under a fitting exponent. The writer takes signed bytes as they are."""
        blocks = self.random.integers(256, size=(*shape[:-1], shape[-1] // 32, 17))
        blocks[..., 0] = 128 + np.frexp(deviation / 8)[1]
        return blocks.astype(np.int8)

    def k_quant(self, kind, shape, deviation):
        """The gguf package cannot make K-quants, so these are random bytes under fitting scales."""
        size, size_bytes = gguf.GGML_QUANT_SIZES[kind]
        blocks = self.random.integers(256, size=(*shape[:-1], shape[-1] // size, size_bytes))
        blocks = blocks.astype(np.uint8)
        if kind == Type.Q4_K:
            blocks[..., :4] = (np.array([1, 7.5]) * deviation / 260).astype("<f2").view(np.uint8)
        elif kind == Type.Q5_K:
            blocks[..., :4] = (np.array([1, 15.5]) * deviation / 520).astype("<f2").view(np.uint8)
        else:
            blocks[..., -2:] = np.array([deviation / 1370], "<f2").view(np.uint8)
        return blocks.reshape(*shape[:-1], -1)

    def attention(self, layer, *, bias=False, fused=False, head_norms=False):
        """Sharp and loud attention, so that the output depends on all of the prompt."""
        queries, keys = HEADS * HEAD_SIZE, self.kv_heads * HEAD_SIZE
        self.norm(layer + "attn_norm")
        parts = {"qkv": queries + 2 * keys} if fused else {"q": queries, "k": keys, "v": keys}
        for part, rows in parts.items():
            self.matrix(f"{layer}attn_{part}", rows, self.width, gain=1.5, bias=bias)
        self.matrix(layer + "attn_output", self.width, queries, gain=3)
        if head_norms:
            self.norm(layer + "attn_q_norm", HEAD_SIZE)
            self.norm(layer + "attn_k_norm", HEAD_SIZE)

    def feed_forward(self, layer, suffix="", experts=(), *, gated=True, bias=False):
        for part in ("gate", "up") if gated else ("up",):
            self.matrix(f"{layer}ffn_{part}{suffix}", *experts, self.hidden, self.width, bias=bias)
        self.matrix(f"{layer}ffn_down{suffix}", *experts, self.width, self.hidden, bias=bias)

    def use_experts(self, used=2):
        self.writer.add_expert_count(EXPERTS)
        self.writer.add_expert_used_count(used)
        self.writer.add_expert_feed_forward_length(self.hidden)

    def experts(self, layer, *, bias=False):
        self.vector(layer + "ffn_gate_inp.weight", EXPERTS, self.width)
        if bias:
            self.vector(layer + "ffn_gate_inp.bias", EXPERTS)
        self.feed_forward(layer, "_exps", (EXPERTS,), bias=bias)

    def write(self):
        self.writer.write_header_to_file()
        self.writer.write_kv_data_to_file()
        self.writer.write_tensors_to_file()
        self.writer.close()


def dense(model, *, bias=False, head_norms=False, **shape):
    model.writer.add_key_length(HEAD_SIZE)
    model.writer.add_value_length(HEAD_SIZE)
    layers = model.begin(**shape)
    for layer in layers:
        model.attention(layer, bias=bias, head_norms=head_norms)
        model.norm(layer + "ffn_norm")
        model.feed_forward(layer)
    return layers


def gemma(model, *, window=WINDOW, **shape):
    model.writer.add_sliding_window(window)
    for layer in dense(model, tied=True, **shape):
        model.norm(layer + "post_attention_norm")
        model.norm(layer + "post_ffw_norm")


def gemma2(model):
    model.writer.add_attn_logit_softcapping(3.0)
    model.writer.add_final_logit_softcapping(30.0)
    gemma(model)


def classic(model):
    """The layers that GPT-2 and BLOOM share."""
    for layer in model.begin(kv_heads=HEADS, context=1024):
        model.attention(layer, bias=True, fused=True)
        model.norm(layer + "ffn_norm")
        model.feed_forward(layer, gated=False, bias=True)
        for name in ("attn_norm", "attn_output", "ffn_norm"):
            model.vector(f"{layer}{name}.bias", model.width)
    model.vector("output_norm.bias", model.width)


def gpt2(model):
    classic(model)
    model.vector("position_embd.weight", 1024, model.width, deviation=0.5)


def bloom(model):
    classic(model)
    model.norm("token_embd_norm")
    model.vector("token_embd_norm.bias", model.width)


def phi3(model):
    model.writer.add_rope_scaling_orig_ctx_len(1024)
    model.vector("rope_factors_short.weight", HEAD_SIZE // 2, mean=1)
    model.vector("rope_factors_long.weight", HEAD_SIZE // 2, mean=4)
    for layer in model.begin():
        model.attention(layer, fused=True)
        model.norm(layer + "ffn_norm")
        model.matrix(layer + "ffn_up", 2 * model.hidden, model.width)
        model.matrix(layer + "ffn_down", model.width, model.hidden)


def qwen3moe(model):
    model.use_experts()
    for layer in model.begin():
        model.attention(layer, head_norms=True)
        model.norm(layer + "ffn_norm")
        model.experts(layer)


def gpt_oss(model):
    model.use_experts()
    model.writer.add_sliding_window(WINDOW)
    for layer in model.begin():
        model.attention(layer, bias=True)
        model.vector(layer + "attn_output.bias", model.width)
        model.vector(layer + "attn_sinks.weight", HEADS, mean=3, deviation=1)
        model.norm(layer + "post_attention_norm")
        model.experts(layer, bias=True)


def llama4(model):
    model.use_experts(used=1)
    model.writer.add_interleave_moe_layer_step(1)
    for layer in model.begin(layers=4, context=32768):
        model.attention(layer)
        model.norm(layer + "ffn_norm")
        model.experts(layer)
        model.feed_forward(layer, "_shexp")


def grok(model):
    """llama.cpp never gives this architecture flash attention."""
    model.use_experts()
    for layer in model.begin():
        model.attention(layer)
        for name in ("attn_output_norm", "ffn_norm", "layer_output_norm"):
            model.norm(layer + name)
        model.experts(layer)


def deepseek2(model, *, absorbed=True):
    """Older files have one matrix that expands the latent, which llama.cpp does not absorb."""
    latent, rope = 64, 16
    model.use_experts()
    model.writer.add_leading_dense_block_count(1)
    model.writer.add_expert_shared_count(1)
    model.writer.add_expert_weights_scale(1.0)
    model.writer.add_q_lora_rank(latent)
    model.writer.add_kv_lora_rank(latent)
    model.writer.add_rope_dimension_count(rope)
    model.writer.add_key_length((latent if absorbed else HEAD_SIZE) + rope)
    model.writer.add_value_length(latent if absorbed else HEAD_SIZE)
    if absorbed:
        model.writer.add_key_length_mla(HEAD_SIZE + rope)
        model.writer.add_value_length_mla(HEAD_SIZE)
    layers = model.begin(kv_heads=1 if absorbed else HEADS)
    for layer in layers:
        model.norm(layer + "attn_norm")
        model.norm(layer + "attn_q_a_norm", latent)
        model.norm(layer + "attn_kv_a_norm", latent)
        model.matrix(layer + "attn_q_a", latent, model.width)
        model.matrix(layer + "attn_q_b", HEADS * (HEAD_SIZE + rope), latent)
        model.matrix(layer + "attn_kv_a_mqa", latent + rope, model.width)
        if absorbed:
            model.matrix(layer + "attn_k_b", HEADS, latent, HEAD_SIZE)
            model.matrix(layer + "attn_v_b", HEADS, HEAD_SIZE, latent)
        else:
            model.matrix(layer + "attn_kv_b", 2 * HEADS * HEAD_SIZE, latent)
        model.matrix(layer + "attn_output", model.width, HEADS * HEAD_SIZE, gain=3)
        model.norm(layer + "ffn_norm")
    model.feed_forward(layers[0])
    model.experts(layers[1])
    model.feed_forward(layers[1], "_shexp")


def non_causal(model):
    model.writer.add_causal_attention(False)
    dense(model)


def embedding(model):
    model.writer.add_pooling_type(gguf.PoolingType.LAST)
    dense(model, head_norms=True)


# Name: architecture, weights, options of the builder. A `hidden` that is no multiple of 4 makes
# ggml's element-wise loops end in their scalar tails.
MODELS: dict[str, tuple[str, Callable, dict]] = {
    "llama": ("llama", dense, {}),
    "llama-q8_0": ("llama", partial(dense, tied=True), {"types": [Type.Q8_0]}),
    "llama-k-quants": (
        "llama",
        dense,
        {"types": [Type.Q4_K, Type.Q6_K, Type.Q5_K], "width": 256, "hidden": 256},
    ),
    "llama-split": ("llama", dense, {"split": 12}),
    "qwen2": ("qwen2", partial(dense, bias=True), {"types": [Type.F32], "hidden": 171}),
    "qwen3": ("qwen3", partial(dense, head_norms=True), {"types": [Type.BF16], "width": 96}),
    "qwen3moe": ("qwen3moe", qwen3moe, {}),
    "qwen3moe-q4_1": ("qwen3moe", qwen3moe, {"types": [Type.Q4_1]}),
    "gemma2": ("gemma2", gemma2, {}),
    "gemma3": ("gemma3", partial(gemma, layers=6, head_norms=True), {}),
    "gemma3-long": (
        "gemma3",
        partial(gemma, layers=6, head_norms=True, window=1024, context=1 << 16),
        {},
    ),
    "gpt2": ("gpt2", gpt2, {}),
    "bloom": ("bloom", bloom, {"hidden": 171}),
    "phi3": ("phi3", phi3, {}),
    "gpt-oss": ("gpt-oss", gpt_oss, {"types": [Type.Q4_0, MXFP4]}),
    "llama4": ("llama4", llama4, {}),
    "deepseek2": ("deepseek2", deepseek2, {}),
    "deepseek2-q8_0": ("deepseek2", deepseek2, {"types": [Type.Q8_0]}),
    "deepseek2-expanded": ("deepseek2", partial(deepseek2, absorbed=False), {}),
    "grok": ("grok", grok, {}),
    "dream": ("dream", partial(dense, bias=True), {}),
    "non-causal": ("llama", non_causal, {}),
    "embedding": ("qwen3", embedding, {}),
    "regex-tokenizer": ("llama", partial(dense, pre="gpt-4o", add_bos=True), {}),
    "sentencepiece": ("llama", partial(dense, pre="sentencepiece"), {}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, (arch, add_weights, options) in MODELS.items():
        model = Builder(folder / f"{name}.gguf", arch, **options)
        add_weights(model)
        model.write()


if __name__ == "__main__":
    main()
