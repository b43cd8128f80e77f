"""Converted checkpoints against transformers. No trained model is among them: each is made by
transformers' own class, with random weights, and saved by it."""

import json

import pytest
import torch
import transformers
from harness import Server
from tiny_checkpoint import TinyCheckpoint
from tiny_hybrids import NAMES, settings

from kvkeep._jobs.convert.checkpoint import Checkpoint
from kvkeep._jobs.convert.families import BY_MODEL_TYPE

PROMPT = torch.randint(256, (45,), generator=torch.Generator().manual_seed(0)).tolist()
STEPS = 4
TOLERANCE = 0.01  # The server's keys and values are in FP16.


@torch.no_grad()
def make(name, **changes):
    """transformers starts norms, biases and D at 0 or 1, and matrices so small that a layer hardly
    counts. Either would hide a mistake."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings(name, **changes))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for tensor, values in model.state_dict().items():
        if tensor.endswith(("A_log", "dt_bias", "dt_proj.bias")):
            values.uniform_(-3, 0.5)  # Some of the state lasts for the whole prompt.
        elif tensor.endswith("bias"):
            values.normal_(0, 0.2)
        elif values.ndim == 1:
            values.uniform_(0.5, 1.5)
        else:
            values.normal_(0, values.shape[-1] ** -0.5)
    # The API names tokens by their text, which special ones share. Keep them out of the best.
    model.get_output_embeddings().weight[256:] = 0
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    for name, content in TinyCheckpoint().files.items():
        if name != "config.json":
            (folder / name).write_text(json.dumps(content))
    return folder


def convert(folder):
    Checkpoint(folder).write_gguf(path := folder / "converted.gguf", "test", "F32")
    return path


@torch.no_grad()
def largest_difference(model, served):
    """Among the 20 best log-probabilities, after the prompt and at each step of a greedy reply."""
    with Server(model=served) as server:
        reply = server.complete(PROMPT, STEPS, logprobs=20)["choices"][0]["logprobs"]
    tokens, differences = list(PROMPT), []
    for top in reply["top_logprobs"]:
        logits = model(torch.tensor([tokens]), use_cache=False).logits[0, -1]
        expected = logits.log_softmax(-1).topk(20)
        actual = torch.tensor(sorted(top.values(), reverse=True))
        differences.append(float((actual - expected.values).abs().max()))
        tokens.append(int(expected.indices[0]))
    assert len(differences) == STEPS
    return max(differences)


@pytest.mark.parametrize("name", NAMES)
def test_a_served_conversion_agrees_with_transformers(name, tmp_path, record_property):
    model = make(name)
    converted = convert(save(model, tmp_path / "published"))
    difference = largest_difference(model, converted)
    record_property("largest_difference", difference)
    assert difference < TOLERANCE
    # As transformers holds them in memory, experts are stacked and some names differ.
    in_memory = convert(save(model, tmp_path / "in memory", save_original_format=False))
    assert in_memory.read_bytes() == converted.read_bytes()


def test_a_granite_with_only_attention_is_a_dense_model(tmp_path):
    model = make("granite with experts", layer_types=["full_attention"] * 3)
    assert largest_difference(model, convert(save(model, tmp_path))) < TOLERANCE


def test_the_comparison_sees_a_fault_in_one_layers_decay(tmp_path):
    model = make("granite")
    converted = convert(save(model, tmp_path))
    model.state_dict()["model.layers.0.mamba.A_log"].add_(0.5)
    assert largest_difference(model, converted) > 2 * TOLERANCE


@pytest.mark.parametrize("model_type", BY_MODEL_TYPE)
def test_fields_that_are_left_out_have_transformers_defaults(model_type):
    config = transformers.CONFIG_MAPPING[model_type]
    for field, value in BY_MODEL_TYPE[model_type].DEFAULTS.items():
        assert getattr(config, "default_theta" if field == "rope_theta" else field, value) == value
