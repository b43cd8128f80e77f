"""Spellings, types and refusals. What the tensors mean is tested against transformers, in
tests/package/test_conversion.py."""

import math
import tracemalloc

import numpy as np
import pytest
from tiny_checkpoint import TinyCheckpoint
from tiny_hybrids import NAMES, settings

from kvkeep._jobs.convert.checkpoint import Checkpoint, check_description
from kvkeep._jobs.convert.families import BY_MODEL_TYPE
from kvkeep._jobs.convert.settings import Settings
from kvkeep.errors import ModelError

# Parts of the names of the matrices that ggml takes only in F32, and of the router.
F32_MATRICES = ("conv1d.", "shortconv.conv.", "ssm_a", "ssm_norm", "ffn_gate_inp")


def hybrid(name, stored=(), **changes):
    """With the tensors that the converter asks for, if the checkpoint has those of `stored`."""
    model = TinyCheckpoint()
    model.config = model.files["config.json"] = settings(name, **changes)
    family = BY_MODEL_TYPE[model.config["model_type"]]
    specs = family(Settings("config.json", {**family.DEFAULTS, **model.config})).tensors(stored)
    shapes = {part.name: part.stored_shape for spec in specs for part in spec.parts}
    random = np.random.RandomState(1)
    model.tensors = {
        tensor: random.randint(-64, 64, shape, np.int8) / np.float32(256)
        for tensor, shape in shapes.items()
    }
    return model


@pytest.mark.parametrize("name", NAMES)
def test_what_ggml_needs_in_f32_stays_exact(convert, name):
    model = hybrid(name)
    exact, result = convert(model), convert(model, "Q8_0")
    for tensor, values in exact.tensors.items():
        if values.ndim == 1 or tensor.endswith("ssm_d") or any(x in tensor for x in F32_MATRICES):
            assert result.types[tensor] == "F32"
            assert (result.tensors[tensor] == values).all()
        else:
            assert result.types[tensor] == ("F16" if values.shape[-1] % 32 else "Q8_0")
            assert np.abs(result.tensors[tensor] - values).max() <= np.abs(values).max() / 200


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("mamba", {"architectures": ["MambaLMHeadModel"], "time_step_rank": 4}),
        ("mamba2", {"time_step_limit": [0.0, math.inf], "time_step_min": 0.001}),
        ("mamba2", {"time_step_limit": [0.0, {"__float__": "Infinity"}]}),
        ("nemotron", {"time_step_limit": [0, 1e308], "auto_map": {"AutoConfig": "own.Config"}}),
        ("nemotron", {"head_dim": None, "attention_head_dim": 32}),
        ("nemotron", {"n_groups": 8, "mamba_n_groups": 3, "num_hidden_layers": None}),
        (
            "nemotron with experts",
            {
                "hybrid_override_pattern": None,
                "layers_block_type": ["mamba", "moe", "attention", "moe"],
            },
        ),
        ("jamba", {"num_experts": 16, "num_local_experts": 4, "sliding_window": None}),
        ("lfm2", {"layer_types": None, "full_attn_idxs": [1]}),
        ("lfm2", {"block_ff_dim": 96, "intermediate_size": 5}),
        ("lfm2", {"block_auto_adjust_ff_dim": False}),  # Two thirds of 96, by 1.2, round up to 96.
        ("lfm2", {"rope_parameters": None, "rope_theta": 50}),
        ("granite", {"layer_types": ["mamba", "attention", "mamba"], "mamba_d_head": 16}),
        ("granite", {"position_embedding_type": "nope", "num_experts_per_tok": 0}),
        (
            "qwen3_next",
            {
                "full_attention_interval": None,
                "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            },
        ),
        (
            "qwen3_next",
            {
                "partial_rotary_factor": 1,
                "rope_parameters": {"rope_theta": 50, "partial_rotary_factor": 0.25},
            },
        ),
    ],
)
def test_other_spellings_give_the_same_file(convert, name, spelling):
    model = hybrid(name)
    expected = convert(model).bytes
    model.config |= spelling
    assert convert(model).bytes == expected


def test_lfm2s_own_word_for_tying_wins(convert):
    model = hybrid("lfm2", tie_embedding=True, tie_word_embeddings=False)
    del model.tensors["lm_head.weight"]
    assert "output.weight" not in convert(model).tensors


@pytest.mark.parametrize(("name", "skips"), [("nemotron", 1), ("qwen3_next", 1), ("jamba", 0)])
def test_multi_token_prediction_is_left_out_in_the_families_that_have_it(convert, name, skips):
    model = hybrid(name)
    expected = convert(model).bytes
    model.tensors["mtp.layers.0.norm.weight"] = np.ones(64, "f")
    if skips:
        assert convert(model).bytes == expected
    else:
        with pytest.raises(ModelError, match=r"mtp\.layers\.0\.norm\.weight has no place"):
            convert(model)


def test_a_missing_expert_is_named(convert):
    model = hybrid("jamba")
    del model.tensors["model.layers.1.feed_forward.experts.3.up_proj.weight"]
    with pytest.raises(ModelError, match=r"no tensor .*experts\.3\.up_proj"):
        convert(model)


def test_a_decay_that_overflows_is_refused(convert):
    model = hybrid("mamba2")
    model.tensors["backbone.layers.1.mixer.A_log"][2] = 100
    with pytest.raises(ModelError, match="A_log has a value that is not finite"):
        convert(model)


@pytest.mark.parametrize("stored", [(), ["model.layers.1.feed_forward.experts.down_proj"]])
def test_memory_does_not_grow_with_experts_one_by_one_or_stacked(tmp_path, stored):
    sizes = {"num_hidden_layers": 2, "num_experts": 2, "intermediate_size": 24000}
    checkpoint = Checkpoint(hybrid("jamba", stored, **sizes).save(tmp_path))
    tracemalloc.start()
    checkpoint.write_gguf(tmp_path / "out.gguf", "tiny", "F32")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 24000 * 64 * 4  # One matrix of one expert.


REFUSED = {
    "mamba": {"expand": 3, "intermediate_size": 96, "use_bias": True, "conv_kernel": 1},
    "mamba2": {
        "time_step_limit": [0.001, math.inf],
        "expand": 1,
        "num_heads": 6,
        "head_dim": 8,
        "n_groups": 3,
        "state_size": 48,
        "hidden_act": "gelu",
    },
    "jamba": {
        "architectures": ["JambaForSequenceClassification"],
        "attn_layer_offset": 2,
        "mamba_expand": 4,
        "mamba_proj_bias": True,
        "head_dim": 32,
        "num_experts": 513,
        "num_experts_per_tok": 5,
        "sliding_window": 4096,
    },
    "lfm2": {
        "conv_bias": True,
        "conv_L_cache": 1,
        "layer_types": ["conv", "sliding_attention", "full_attention"],
        "num_attention_heads": 6,
        "partial_rotary_factor": 0.5,
    },
    "lfm2 with experts": {
        "layer_types": ["conv"] * 3,
        "norm_topk_prob": False,
        "num_dense_layers": 4,
    },
    "granite": {
        "layer_types": ["mamba"] * 3,
        "logits_scaling": 0,
        "position_embedding_type": "alibi",
        "time_step_limit": [0, 100],
    },
    "granite with experts": {"layer_types": ["mamba", "attention"], "mamba_expand": 3},
    "nemotron": {
        "attention_bias": True,
        "hybrid_override_pattern": "M-*E",
        "layers_block_type": ["mamba", "attention", "conv"],
        "mamba_dt_limit": [0.1, 1],
        "mlp_hidden_act": "silu",
        "use_bias": True,
    },
    "nemotron with experts": {"hybrid_override_pattern": "ME", "mlp_bias": True, "n_group": 8},
    "qwen3_next": {
        "attention_bias": True,
        "decoder_sparse_step": 2,
        "full_attention_interval": 4,
        "layer_types": ["linear_attention", "full_attention", "full_attention"],
        "linear_num_key_heads": 4,
        "linear_value_head_dim": 32,
        "mlp_only_layers": [0],
        "norm_topk_prob": False,
        "partial_rotary_factor": 0.1,
    },
    "falcon_h1": {
        "attention_bias": True,
        "mamba_norm_before_gate": True,
        "mlp_multipliers": [1, "2"],
        "projectors_bias": True,
        "ssm_multipliers": [1, 1],
    },
}


@pytest.mark.parametrize(("name", "field"), [(n, f) for n in REFUSED for f in REFUSED[n]])
def test_what_a_gguf_cannot_honour_is_refused_by_name_without_the_weights(tmp_path, name, field):
    model = TinyCheckpoint()
    model.tensors = {}
    model.files["config.json"] = settings(name)
    assert check_description(model.save(tmp_path), ["model.safetensors"])
    model.files["config.json"] = settings(name, **{field: REFUSED[name][field]})
    with pytest.raises(ModelError, match=f"`{field}` in config.json"):
        check_description(model.save(tmp_path), ["model.safetensors"])


def test_nvidias_quantised_checkpoints_are_refused_without_the_weights(tmp_path):
    folder = hybrid("nemotron").save(tmp_path)
    with pytest.raises(ModelError, match="quantised"):
        check_description(folder, ["model.safetensors", "hf_quant_config.json"])
