"""Spellings, sizes and refusals of the families that have only attention. What the tensors mean is
tested against transformers, in tests/package/test_conversion.py."""

import tracemalloc

import numpy as np
import pytest
from tiny_checkpoint import TinyCheckpoint
from tiny_families import settings

from kvkeep._jobs.convert.checkpoint import Checkpoint, check_description
from kvkeep._jobs.pull import conversion
from kvkeep._jobs.pull.sources import Folder
from kvkeep.errors import ModelError


def describe(folder, config):
    model = TinyCheckpoint()
    model.tensors, model.files["config.json"] = {}, config
    return check_description(model.save(folder), ["model.safetensors"])


def checkpoint(folder, name, **changes):
    """With the tensors that the converter asks for."""
    model = TinyCheckpoint()
    model.files["config.json"] = config = settings(name, **changes)
    specs = describe(folder, config).architecture.tensors(())
    model.tensors = {p.name: np.ones(p.stored_shape, "f") for spec in specs for p in spec.parts}
    return model.save(folder)


# Between them: a tied head, fused tensors, and experts.
@pytest.mark.parametrize("name", ["gemma3 with vision", "phi3", "gpt-oss"])
def test_the_size_is_known_before_the_weights(convert, tmp_path, name):
    tensors = convert(checkpoint(tmp_path, name)).tensors
    size_bytes = sum(values.nbytes for key, values in tensors.items() if "rope_" not in key)
    assert describe(tmp_path, settings(name)).size_bytes("F32") == size_bytes


@pytest.mark.parametrize("shards", [1, 2])
def test_a_stored_head_counts_though_the_config_ties_it(convert, tmp_path, shards):
    model = TinyCheckpoint()
    model.files["config.json"] = config = settings("ministral3 with vision")
    tied = describe(tmp_path / "tied", config)
    parts = [part for spec in tied.architecture.tensors(()) for part in spec.parts]
    model.tensors = {
        f"language_model.{part.name}": np.full(part.stored_shape, index, "f")
        for index, part in enumerate(parts)
    }
    folder = model.save(tmp_path / "untied", shards=shards)
    size_bytes = sum(values.nbytes for values in convert(folder).tensors.values())
    files = [file.name for file in folder.iterdir()]
    for shard in folder.glob("*-of-*"):  # The index is enough.
        shard.unlink()
    assert check_description(folder, files).size_bytes("F32") == size_bytes > tied.size_bytes("F32")


@pytest.mark.parametrize(("name", "kind"), [("mistral", "llama"), ("phi3", "phi3")])
def test_a_window_that_llama_cpp_lacks_ends_the_context(convert, tmp_path, capsys, name, kind):
    for window, context in [(256, 256), (100, 100)]:
        fields = convert(checkpoint(tmp_path, name, sliding_window=window)).fields
        assert fields[f"{kind}.context_length"] == context
        assert ("tokens, and not 256" in capsys.readouterr().err) == (context < 256)


def test_memory_does_not_grow_with_experts_that_are_stored_transposed(tmp_path):
    sizes = {"num_hidden_layers": 2, "layer_types": None, "intermediate_size": 1024}
    model = Checkpoint(checkpoint(tmp_path, "gpt-oss", num_local_experts=32, **sizes))
    tracemalloc.start()
    model.write_gguf(tmp_path / "out.gguf", "tiny", "F32")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 32 * 1024 * 64 * 4  # One tensor of the result.


def test_experts_in_mxfp4_are_not_quantised_again(tmp_path):
    describe(tmp_path, settings("gpt-oss", quantization_config={"quant_method": "mxfp4"}))
    with pytest.raises(ModelError, match="cannot become Q4_0: its experts are in MXFP4"):
        conversion.converted(Folder(tmp_path, tmp_path), "Q4_0", tmp_path, quantize=None)


YARN = {"rope_type": "yarn", "factor": 4}
REFUSED = {
    "gemma3": {
        "attention_bias": True,
        "attn_logit_softcapping": 50,
        "hidden_activation": "silu",
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        "rope_scaling": YARN,
        "sliding_window_pattern": 4,
        "use_bidirectional_attention": True,
    },
    "gemma3 with vision": {"rope_parameters": {"sliding_attention": YARN}},
    "mistral": {"layer_types": ["chunked_attention"] * 3},
    "phi3": {"head_dim": 32},
    "smollm3": {"attention_bias": True, "no_rope_layers": [1, 0, 1, 0, 1]},
    "qwen3 with experts": {"mlp_only_layers": [0], "norm_topk_prob": False},
    "gpt-oss": {
        "attention_bias": False,
        "layer_types": ["full_attention"] * 3,
        "swiglu_limit": 10,
        "tie_word_embeddings": True,
    },
}


@pytest.mark.parametrize(("name", "field"), [(n, f) for n in REFUSED for f in REFUSED[n]])
def test_what_a_gguf_cannot_honour_is_refused_by_name(tmp_path, name, field):
    changes = {"rope_scaling": None} if field == "rope_parameters" else {}
    with pytest.raises(ModelError, match=f"`{field}` in config.json"):
        describe(tmp_path, settings(name, **changes, **{field: REFUSED[name][field]}))


@pytest.mark.parametrize("name", ["gpt-oss", "ministral3 with vision"])
def test_other_quantised_checkpoints_are_refused(tmp_path, name):
    with pytest.raises(ModelError, match=r"quantised \(fp8\)"):
        describe(tmp_path, settings(name) | {"quantization_config": {"quant_method": "fp8"}})
