import hashlib
import math
import tracemalloc

import numpy as np
import pytest
from tiny_checkpoint import HIDDEN, TinyCheckpoint

from kvkeep._jobs.convert import safetensors
from kvkeep._jobs.convert.checkpoint import Checkpoint
from kvkeep.errors import ModelError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
QUERY = "model.layers.1.self_attn.q_proj"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@pytest.mark.parametrize(("dtype", "shards"), [("F32", 1), ("F16", 1), ("BF16", 3)])
def test_the_result_does_not_depend_on_storage_or_chunks(
    convert, tmp_path, monkeypatch, dtype, shards
):
    model = TinyCheckpoint(attention_bias=True)
    expected = convert(model).bytes
    monkeypatch.setattr(safetensors, "_CHUNK_ELEMENTS", 100)
    assert convert(model.save(tmp_path, dtype, shards)).bytes == expected


@pytest.mark.parametrize(("weight_type", "error"), [("F16", 0), ("BF16", 0), ("Q8_0", 0.0012)])
def test_matrices_take_the_type_and_vectors_stay_exact(convert, weight_type, error):
    model = TinyCheckpoint("qwen2")
    exact, result = convert(model), convert(model, weight_type)
    for name, values in exact.tensors.items():
        assert result.types[name] == (weight_type if values.ndim == 2 else "F32")
        assert np.abs(result.tensors[name] - values).max() <= error


def test_rows_that_do_not_divide_into_blocks_stay_f16(convert):
    result = convert(TinyCheckpoint(head_dim=12), "Q8_0")
    assert result.types["blk.0.attn_output.weight"] == "F16"
    assert result.types["blk.0.attn_q.weight"] == "Q8_0"


@pytest.mark.parametrize(
    ("model", "first_rows"),
    [
        (TinyCheckpoint("llama", attention_bias=True), [0, 8, 1, 9]),
        (TinyCheckpoint("qwen2"), [0, 1, 2, 3]),
    ],
)
def test_only_llama_has_its_query_heads_interleaved(convert, model, first_rows):
    result = convert(model)
    for part in ("weight", "bias"):
        second_head = model.tensors[f"{QUERY}.{part}"][16:]
        assert (result.tensors[f"blk.1.attn_q.{part}"][16:20] == second_head[first_rows]).all()


def test_qwen3_has_its_own_head_size_and_head_norms(convert):
    result = convert(TinyCheckpoint("qwen3", head_dim=32))
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        assert result.fields[f"qwen3.{key}"] == 32
    assert result.tensors["blk.0.attn_k_norm.weight"].shape == (32,)


@pytest.mark.parametrize("stored", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_tied_embeddings_are_stored_once_under_whichever_names_they_come(convert, stored):
    model = TinyCheckpoint(tie_word_embeddings=True)
    values = model.tensors.pop(EMBEDDING)
    model.tensors |= dict.fromkeys(stored, values)
    tensors = convert(model).tensors
    assert "output.weight" not in tensors
    assert (tensors["token_embd.weight"] == values).all()


def test_a_tied_head_that_differs_is_kept(convert, monkeypatch):
    monkeypatch.setattr(safetensors, "_CHUNK_ELEMENTS", 100)
    model = TinyCheckpoint(tie_word_embeddings=True)
    model.tensors[HEAD] = model.tensors[EMBEDDING].copy()
    model.tensors[HEAD][-1, -1] += 0.25
    assert (convert(model).tensors["output.weight"] == model.tensors[HEAD]).all()


def test_the_weights_are_those_that_transformers_would_choose(convert, tmp_path):
    def norm():
        return convert(tmp_path).tensors["output_norm.weight"][0]

    model = TinyCheckpoint()
    for value, shards in [(2, 2), (3, 1)]:  # A single file wins over an index that was left behind.
        model.tensors["model.norm.weight"][0] = value
        model.save(tmp_path, shards=shards)
        assert norm() == value
    model.config["transformers_weights"] = "model.safetensors.index.json"
    model.save(tmp_path)
    assert norm() == 2
    model.config["transformers_weights"] = "model.safetensors.old.safetensors"
    model.save(tmp_path).joinpath("model.safetensors").rename(
        tmp_path / model.config["transformers_weights"]
    )
    assert norm() == 3


def test_a_field_that_is_left_out_has_transformers_default(convert):
    model = TinyCheckpoint("qwen3", head_dim=128, rms_norm_eps=1e-6, max_position_embeddings=32768)
    expected = convert(model).bytes
    for name in ("head_dim", "rms_norm_eps", "max_position_embeddings"):
        del model.config[name]
    assert convert(model).bytes == expected


@pytest.mark.parametrize(
    ("config", "same"),
    [
        ({"rope_scaling": {}, "rope_parameters": LLAMA3_ROPE}, {"rope_parameters": LLAMA3_ROPE}),
        (
            {"rope_scaling": LLAMA3_ROPE, "rope_parameters": {"rope_theta": 5}},
            {"rope_scaling": LLAMA3_ROPE},
        ),
        (
            {"rope_scaling": LLAMA3_ROPE, "original_max_position_embeddings": 64},
            {"rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 64}},
        ),
    ],
)
def test_rope_settings_that_overlap_are_read_as_transformers_reads_them(convert, config, same):
    assert convert(TinyCheckpoint(**config)).bytes == convert(TinyCheckpoint(**same)).bytes


@pytest.mark.parametrize(
    ("family", "weight_type", "digest"),
    [("llama", "Q8_0", "8e7e022ba5f48eae"), ("qwen2", "F16", "5a24db4dd92cb1a9")],
)
def test_a_conversion_with_nothing_new_to_say_has_the_bytes_of_version_1(
    convert, family, weight_type, digest
):
    """Every stored block's key covers those bytes."""
    model = TinyCheckpoint(family, tie_word_embeddings=True)
    model.files["generation_config.json"] = {"eos_token_id": 260}
    assert hashlib.sha256(convert(model, weight_type).bytes).hexdigest()[:16] == digest


def test_llama3_scaling_is_the_same_in_both_spellings(convert):
    old = convert(TinyCheckpoint(rope_theta=500000, rope_scaling=LLAMA3_ROPE))
    new = convert(TinyCheckpoint(rope_parameters=LLAMA3_ROPE | {"rope_theta": 500000.0}))
    assert old.bytes == new.bytes
    assert new.fields["llama.rope.freq_base"] == 500000
    blend = (8192 / math.sqrt(500000) / math.tau - 1) / 3
    expected = [1, 1, 1, 1, 1 / ((1 - blend) / 8 + blend), 8, 8, 8]
    assert new.tensors["rope_freqs.weight"].tolist() == pytest.approx(expected)


def test_yarn_extends_the_context(convert):
    rope = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 512}
    fields = convert(TinyCheckpoint("qwen2", rope_scaling=rope)).fields
    assert fields["qwen2.rope.scaling.type"] == "yarn"
    assert fields["qwen2.rope.scaling.original_context_length"] == 512
    assert fields["qwen2.context_length"] == 2048


def test_memory_does_not_grow_with_a_tensor(tmp_path):
    model = TinyCheckpoint(intermediate_size=40000)
    for name in model.tensors:
        if ".mlp." in name:
            shape = (HIDDEN, 40000) if "down" in name else (40000, HIDDEN)
            model.tensors[name] = np.zeros(shape, np.float32)
    checkpoint = Checkpoint(model.save(tmp_path))
    tracemalloc.start()
    checkpoint.write_gguf(tmp_path / "out.gguf", "tiny", "F32")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 40000 * HIDDEN * 4


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "bloom"}, "bloom"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ({"configuration_files": ["config.5.0.0.json"]}, "configuration_files"),
        ({"transformers_weights": "../model.safetensors"}, "not a file beside it"),
        ({"transformers_weights": "other.safetensors"}, "has no other.safetensors"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"factor": 2}}, "no `type`"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "beta_fast": 8}}, "beta_fast"),
        ({"rope_scaling": LLAMA3_ROPE | {"low_freq_factor": None}}, "low_freq_factor"),
        ({"hidden_size": None}, "no `hidden_size`"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_hidden_layers": 2**30}, "1073741824 layers"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2.input_layernorm.weight"),
        ({"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight has no place"),
        ({"intermediate_size": 32}, "gate_proj.weight has shape"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(convert, change, named):
    model = TinyCheckpoint()
    model.config |= change
    with pytest.raises(ModelError, match=named):
        convert(model)


@pytest.mark.parametrize(("value", "weight_type"), [(1e6, "F16"), (math.nan, "Q8_0")])
def test_a_value_that_the_type_cannot_hold_is_refused(convert, value, weight_type):
    model = TinyCheckpoint()
    model.tensors[f"{QUERY}.weight"][3, 5] = value
    with pytest.raises(ModelError, match=QUERY):
        convert(model, weight_type)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "not a safetensors file"),
        (lambda data: data.replace(b'"BF16"', b'"I16" '), "I16"),
    ],
)
def test_damaged_weights_are_refused(convert, tmp_path, damage, named):
    file = TinyCheckpoint().save(tmp_path) / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ModelError, match=named):
        convert(tmp_path)


def test_an_index_cannot_name_files_outside_the_checkpoint(convert, tmp_path):
    index = TinyCheckpoint().save(tmp_path, shards=2) / "model.safetensors.index.json"
    index.write_text('{"weight_map": {"a": "../model.safetensors"}}')
    with pytest.raises(ModelError, match="not a file beside it"):
        convert(tmp_path)
