"""Writes small GGUF models that have recurrent state: make_hybrids.py FOLDER [NAME...]."""

import argparse
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type
from make_models import EXPERTS, HEAD_SIZE, HEADS, Builder

SIGMOID_GATING = 2


@dataclass(frozen=True)
class Shape:
    """`layers` has a letter for each: Recurrent, Attention, Both, or only a Feed-forward part.

    For a delta net, `groups` are the key heads, `heads` the value heads, and `state` their size.
    """

    architecture: str
    layers: str
    kernel: int = 4
    state: int = 16
    groups: int = 1
    heads: int = 8
    experts: bool = False
    kv_heads: int = 2
    width: int = 128
    hidden: int = 160
    types: tuple[Type, ...] = (Type.F16,)
    context: int = 16384


class HybridBuilder(Builder):
    """Its states remember from a few tokens to thousands, so that a wrong one shows in logits."""

    def __init__(self, path, shape):
        self.shape = shape
        super().__init__(
            path, shape.architecture, types=shape.types, width=shape.width, hidden=shape.hidden
        )

    def setting(self, name, value):
        """Replaces what `begin` wrote. The gguf package has no method for most of these."""
        key = f"{self.shape.architecture}.{name}"
        self.writer.kv_data[0].pop(key, None)
        add = {
            bool: self.writer.add_bool,
            int: self.writer.add_uint32,
            float: self.writer.add_float32,
            list: self.writer.add_array,
        }
        add[type(value)](key, value)

    def begin_layers(self, **options):
        """Returns each layer's prefix and letter."""
        shape = self.shape
        prefixes = self.begin(
            layers=len(shape.layers), kv_heads=shape.kv_heads, context=shape.context, **options
        )
        self.setting("attention.key_length", HEAD_SIZE)
        self.setting("attention.value_length", HEAD_SIZE)
        if shape.experts:
            self.use_experts()
        return list(zip(prefixes, shape.layers, strict=True))

    def mark_attention_layers(self):
        heads = [self.shape.kv_heads * (kind == "A") for kind in self.shape.layers]
        self.setting("attention.head_count_kv", heads)

    def state_settings(self, *, inner, rank):
        self.setting("ssm.conv_kernel", self.shape.kernel)
        self.setting("ssm.state_size", self.shape.state)
        self.setting("ssm.inner_size", inner)
        self.setting("ssm.time_step_rank", rank)

    def decay_rates(self, *shape):
        """From 2^-8 to 2 along the last dimension, for a time step that is about 1/20."""
        exponents = np.linspace(-8, 1, shape[-1]).round().astype(np.int32)
        return np.ldexp(self.noise(shape, 0.1) - np.float32(1), exponents)

    def convolution(self, layer, channels):
        self.vector(layer + "ssm_conv1d.weight", channels, self.shape.kernel, deviation=0.6)
        self.vector(layer + "ssm_conv1d.bias", channels)

    def mamba(self, layer, *, norms=False):
        inner, state, rank = 2 * self.width, self.shape.state, 32
        self.state_settings(inner=inner, rank=rank)
        self.matrix(layer + "ssm_in", 2 * inner, self.width)
        self.convolution(layer, inner)
        self.matrix(layer + "ssm_x", rank + 2 * state, inner)
        self.matrix(layer + "ssm_dt", inner, rank, gain=0.5)
        self.vector(layer + "ssm_dt.bias", inner, mean=-3, deviation=0.3)
        self.writer.add_tensor(layer + "ssm_a", self.decay_rates(inner, state))
        self.vector(layer + "ssm_d", inner, mean=0.5)
        self.matrix(layer + "ssm_out", self.width, inner)
        if norms:
            for part, size in {"dt": rank, "b": state, "c": state}.items():
                self.norm(f"{layer}ssm_{part}_norm", size)

    def mamba2(self, layer):
        inner, heads, groups = 2 * self.width, self.shape.heads, self.shape.groups
        channels = inner + 2 * groups * self.shape.state
        self.state_settings(inner=inner, rank=heads)
        self.setting("ssm.group_count", groups)
        self.matrix(layer + "ssm_in", inner + channels + heads, self.width)
        self.convolution(layer, channels)
        self.vector(layer + "ssm_dt.bias", heads, mean=-3, deviation=0.3)
        self.writer.add_tensor(layer + "ssm_a", self.decay_rates(heads).reshape(heads, 1))
        self.vector(layer + "ssm_d", heads, 1, mean=0.5)
        self.vector(layer + "ssm_norm.weight", groups, inner // groups, mean=1)
        self.matrix(layer + "ssm_out", self.width, inner, gain=2)

    def short_convolution(self, layer):
        self.setting("shortconv.l_cache", self.shape.kernel)
        self.matrix(layer + "shortconv.in_proj", 3 * self.width, self.width)
        self.vector(layer + "shortconv.conv.weight", self.width, self.shape.kernel, deviation=0.6)
        self.matrix(layer + "shortconv.out_proj", self.width, self.width, gain=2)

    def delta_net(self, layer, *, fused_gates):
        size, heads = self.shape.state, self.shape.heads
        keys, values = self.shape.groups * size, heads * size
        self.state_settings(inner=values, rank=heads)
        self.setting("ssm.group_count", self.shape.groups)
        self.matrix(layer + "attn_qkv", 2 * keys + values, self.width)
        self.matrix(layer + "attn_gate", values, self.width)
        # The delta rule overwrites along the key, so only a key's faint channels remember long.
        kernels = self.noise((2 * keys + values, self.shape.kernel), 0.6)
        kernels[keys : 2 * keys] /= 2 ** (np.arange(keys)[:, None] % 5)
        self.writer.add_tensor(layer + "ssm_conv1d.weight", kernels)
        self.vector(layer + "ssm_dt.bias", heads, mean=-3, deviation=0.3)
        self.writer.add_tensor(layer + "ssm_a", self.decay_rates(heads))
        gates = {"ba": 2 * heads} if fused_gates else {"beta": heads, "alpha": heads}
        for part, rows in gates.items():
            self.matrix(f"{layer}ssm_{part}", rows, self.width)
        self.norm(layer + "ssm_norm", size)
        self.matrix(layer + "ssm_out", self.width, values, gain=2)

    def gated_attention(self, layer):
        """Half of the query projection is a gate on the output."""
        queries, keys = HEADS * HEAD_SIZE, self.kv_heads * HEAD_SIZE
        for part, rows in {"q": 2 * queries, "k": keys, "v": keys}.items():
            self.matrix(f"{layer}attn_{part}", rows, self.width, gain=1.5)
        self.matrix(layer + "attn_output", self.width, queries, gain=3)
        self.norm(layer + "attn_q_norm", HEAD_SIZE)
        self.norm(layer + "attn_k_norm", HEAD_SIZE)

    def mixer(self, layer, kind, recurrent, **attention):
        if kind == "A":
            self.attention(layer, **attention)
        else:
            self.norm(layer + "attn_norm")
            recurrent(layer)

    def shared_expert(self, layer, *, gated=True):
        self.setting("expert_shared_feed_forward_length", self.hidden)
        self.feed_forward(layer, "_shexp", gated=gated)


def pure(model):
    is_mamba2 = model.shape.architecture == "mamba2"
    for layer, kind in model.begin_layers():
        model.mixer(layer, kind, model.mamba2 if is_mamba2 else model.mamba)
    # llama.cpp b9222 sizes a Mamba-2 model's tensors by the count of attention heads.
    model.setting("attention.head_count", model.shape.heads if is_mamba2 else 0)
    model.setting("feed_forward_length", 0)
    for name in ("head_count_kv", "key_length", "value_length"):
        del model.writer.kv_data[0][f"{model.shape.architecture}.attention.{name}"]


def jamba(model):
    for index, (layer, kind) in enumerate(model.begin_layers()):
        model.mixer(layer, kind, partial(model.mamba, norms=True))
        model.norm(layer + "ffn_norm")
        if model.shape.experts and index % 2:
            model.experts(layer)
        else:
            model.feed_forward(layer)
    model.mark_attention_layers()


def lfm2(model):
    layers = model.begin_layers(tied=True, last_norm="token_embd_norm")
    for index, (layer, kind) in enumerate(layers):
        model.mixer(layer, kind, model.short_convolution, head_norms=True)
        model.norm(layer + "ffn_norm")
        if model.shape.experts and index > 0:
            model.experts(layer)
            model.vector(layer + "exp_probs_b.bias", EXPERTS)
        else:
            model.feed_forward(layer)
    model.mark_attention_layers()
    if model.shape.experts:
        model.setting("leading_dense_block_count", 1)
        model.setting("expert_gating_func", SIGMOID_GATING)


def granite(model):
    for layer, kind in model.begin_layers():
        model.mixer(layer, kind, model.mamba2)
        model.norm(layer + "ffn_norm")
        if model.shape.experts:
            model.experts(layer)
            model.shared_expert(layer)
        else:
            model.feed_forward(layer)
    model.mark_attention_layers()
    model.setting("rope.scaling.finetuned", False)  # Granite's switch for RoPE.
    for name, scale in {"embedding": 1.5, "residual": 0.7, "logit": 1.25}.items():
        model.setting(f"{name}_scale", scale)
    model.setting("attention.scale", 0.125)


def nemotron(model):
    for layer, kind in model.begin_layers():
        if kind != "F":
            model.mixer(layer, kind, model.mamba2)
            continue
        model.norm(layer + "attn_norm")
        if model.shape.experts:
            model.vector(layer + "ffn_gate_inp.weight", EXPERTS, model.width)
            model.vector(layer + "exp_probs_b.bias", EXPERTS)
            model.feed_forward(layer, "_exps", (EXPERTS,), gated=False)
            model.shared_expert(layer, gated=False)
        else:
            model.feed_forward(layer, gated=False)
    model.mark_attention_layers()
    model.setting("feed_forward_length", [model.hidden * (k == "F") for k in model.shape.layers])


def falcon(model):
    for layer, _ in model.begin_layers():
        model.attention(layer)
        model.mamba2(layer)
        model.vector(layer + "ffn_norm", model.width, mean=1)
        model.feed_forward(layer)


def qwen(model):
    """Attention comes at a fixed interval."""
    shape = model.shape
    is_next = shape.architecture == "qwen3next"
    for layer, kind in model.begin_layers():
        model.norm(layer + "attn_norm")
        if kind == "A":
            model.gated_attention(layer)
        else:
            model.delta_net(layer, fused_gates=is_next)
        model.norm(layer + "post_attention_norm")
        if shape.experts:
            model.experts(layer)
            model.shared_expert(layer)
            model.vector(layer + "ffn_gate_inp_shexp.weight", model.width)
        else:
            model.feed_forward(layer)
    model.setting("full_attention_interval", shape.layers.index("A") + 1)
    model.setting("rope.dimension_count", HEAD_SIZE // 2)
    if not is_next:
        model.setting("rope.dimension_sections", [3, 3, 2, 0])


def plamo(model):
    """Mamba-2's scan, with Mamba's projections and norms."""
    shape = model.shape
    inner, heads, rank = 2 * model.width, shape.heads, 64
    for layer, kind in model.begin_layers():
        model.norm(layer + "attn_norm")
        if kind == "A":
            queries, keys = HEADS * HEAD_SIZE, shape.kv_heads * HEAD_SIZE
            model.matrix(layer + "attn_qkv", queries + 2 * keys, model.width)
            model.vector(layer + "attn_q_norm.weight", HEADS, HEAD_SIZE, mean=1)
            model.vector(layer + "attn_k_norm.weight", shape.kv_heads, HEAD_SIZE, mean=1)
            model.matrix(layer + "attn_output", model.width, queries)
        else:
            model.matrix(layer + "ssm_in", 2 * inner, model.width)
            model.vector(layer + "ssm_conv1d.weight", inner, shape.kernel, deviation=0.6)
            model.matrix(layer + "ssm_x", rank + 2 * shape.state, inner)
            model.matrix(layer + "ssm_dt", heads, rank, gain=0.5)
            model.vector(layer + "ssm_dt.bias", heads, mean=-3, deviation=0.3)
            model.writer.add_tensor(layer + "ssm_a", model.decay_rates(heads))
            model.vector(layer + "ssm_d", heads, mean=0.5)
            model.matrix(layer + "ssm_out", model.width, inner)
            for part, size in {"dt": rank, "b": shape.state, "c": shape.state}.items():
                model.vector(f"{layer}ssm_{part}_norm", size, mean=1)
        for name in ("post_attention_norm", "ffn_norm.weight", "post_ffw_norm"):
            model.vector(layer + name, model.width, mean=1)
        model.matrix(layer + "ffn_up", 2 * model.hidden, model.width)
        model.matrix(layer + "ffn_down", model.width, model.hidden)
    model.mark_attention_layers()
    model.state_settings(inner=inner, rank=heads)
    model.setting("ssm.group_count", 0)


def kimi(model):
    """A delta net with three convolutions and a gate for each channel, and latent attention."""
    shape = model.shape
    size, inner, latent, rope = shape.state, HEADS * shape.state, 64, 16
    for layer, kind in model.begin_layers():
        model.norm(layer + "attn_norm")
        if kind == "A":
            model.matrix(layer + "attn_q", HEADS * (HEAD_SIZE + rope), model.width)
            model.matrix(layer + "attn_kv_a_mqa", latent + rope, model.width)
            model.norm(layer + "attn_kv_a_norm", latent)
            model.matrix(layer + "attn_k_b", HEADS, latent, HEAD_SIZE)
            model.matrix(layer + "attn_v_b", HEADS, HEAD_SIZE, latent)
            model.matrix(layer + "attn_output", model.width, HEADS * HEAD_SIZE, gain=3)
        else:
            for part in "qkv":
                model.matrix(f"{layer}attn_{part}", inner, model.width)
                name = f"{layer}ssm_conv1d_{part}.weight"
                model.vector(name, inner, 1, shape.kernel, deviation=0.6)
            for part in "fg":
                model.matrix(f"{layer}ssm_{part}_a", size, model.width)
                model.matrix(f"{layer}ssm_{part}_b", inner, size)
            model.matrix(layer + "ssm_beta", HEADS, model.width)
            model.writer.add_tensor(layer + "ssm_a", model.decay_rates(HEADS).reshape(HEADS, 1))
            model.vector(layer + "ssm_dt.bias", inner, mean=-3, deviation=0.3)
            model.norm(layer + "ssm_norm", size)
            model.matrix(layer + "attn_output", model.width, inner, gain=2)
        model.norm(layer + "ffn_norm")
        model.experts(layer)
        model.vector(layer + "exp_probs_b.bias", EXPERTS)
        model.feed_forward(layer, "_shexp")
    model.mark_attention_layers()
    for name, value in {
        "ssm.conv_kernel": shape.kernel,
        "kda.head_dim": size,
        "attention.kv_lora_rank": latent,
        "attention.key_length": latent + rope,
        "attention.value_length": latent,
        "attention.key_length_mla": HEAD_SIZE + rope,
        "attention.value_length_mla": HEAD_SIZE,
        "rope.dimension_count": rope,
        "expert_shared_count": 1,
        "expert_gating_func": SIGMOID_GATING,
    }.items():
        model.setting(name, value)


def rwkv(model):
    """Its recurrence is one that kvkeep refuses."""
    rank = 32
    for layer, _ in model.begin_layers():
        model.norm(layer + "attn_norm")
        mix = layer + "time_mix_"
        model.matrix(mix + "w1", 5 * rank, model.width)
        model.matrix(mix + "w2", 5, model.width, rank)
        model.vector(mix + "lerp_x.weight", model.width)
        model.vector(mix + "lerp_fused.weight", 5, 1, 1, model.width)
        model.vector(mix + "decay.weight", model.width)
        model.matrix(mix + "decay_w1", rank, model.width)
        model.matrix(mix + "decay_w2", model.width, rank)
        for part in ("key", "value", "receptance", "gate", "output"):
            model.matrix(mix + part, model.width, model.width)
        model.norm(layer + "ffn_norm")
        model.feed_forward(layer)
    model.setting("wkv.head_size", HEAD_SIZE)
    model.setting("time_mix_extra_dim", rank)
    model.setting("time_decay_extra_dim", rank)
    model.setting("token_shift_count", 1)


FAMILIES = {
    "mamba": pure,
    "mamba2": pure,
    "jamba": jamba,
    "lfm2": lfm2,
    "lfm2moe": lfm2,
    "granitehybrid": granite,
    "nemotron_h": nemotron,
    "nemotron_h_moe": nemotron,
    "falcon-h1": falcon,
    "qwen3next": qwen,
    "qwen35": qwen,
    "qwen35moe": qwen,
    "plamo2": plamo,
    "kimi-linear": kimi,
    "rwkv6qwen2": rwkv,
}

# Those that the build makes.
MODELS = {
    "jamba": Shape("jamba", "RARR", experts=True),
    "lfm2": Shape("lfm2", "RARAR", kernel=3),
    "granitehybrid": Shape("granitehybrid", "RRA", state=32),
    "nemotron_h": Shape("nemotron_h", "RFARF", groups=2, heads=4, hidden=171),
    "qwen3next": Shape("qwen3next", "RRAR", state=32, groups=2, heads=4, experts=True),
    "mamba2": Shape("mamba2", "RR", groups=4, kernel=5),
    "mamba": Shape("mamba", "RR"),
    "falcon-h1": Shape("falcon-h1", "BB", groups=2),
    "lfm2moe": Shape("lfm2moe", "RARA", kernel=4, experts=True),
    "nemotron_h_moe": Shape("nemotron_h_moe", "RFAFR", groups=8, heads=16, experts=True),
    "qwen35": Shape("qwen35", "RARA", state=16, groups=2, heads=6),
    "qwen35moe": Shape("qwen35moe", "RRRA", state=64, groups=2, heads=2, experts=True),
    "plamo2": Shape("plamo2", "RAR"),
    "kimi-linear": Shape("kimi-linear", "RAR", state=32, kv_heads=1, experts=True),
    # These are refused.
    "lfm2-no-attention": Shape("lfm2", "R"),
    "lfm2-wide": Shape("lfm2", "RA", kernel=17),
    "rwkv6qwen2": Shape("rwkv6qwen2", "R", kv_heads=HEADS),
}
# Those that are made when they are named.
MORE_MODELS = {
    "jamba-odd": Shape("jamba", "ARRA", kernel=2, state=12, kv_heads=1, hidden=171),
    "granitehybrid-moe": Shape("granitehybrid", "ARR", state=128, heads=4, experts=True),
    "granitehybrid-odd": Shape("granitehybrid", "RAR", kernel=3, state=24, heads=6, width=96),
    **{
        f"{name}-q8_0": replace(shape, types=(Type.Q8_0,), hidden=160)
        for name, shape in MODELS.items()
    },
}


def write(path, shape):
    model = HybridBuilder(path, shape)
    FAMILIES[shape.architecture](model)
    model.write()


def main():
    shapes = MODELS | MORE_MODELS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"all, or of: {' '.join(shapes)}")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in shapes if options.names == ["all"] else options.names or MODELS:
        write(options.folder / f"{name}.gguf", shapes[name])


if __name__ == "__main__":
    main()
