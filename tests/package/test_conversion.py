"""Converted checkpoints against transformers. No trained model is among them: each is made by
transformers' own class, with random weights, and saved by it."""

import json
import shutil
import socket
import subprocess

import pytest
import safetensors.torch
import tiny_families
import torch
import transformers
from harness import Call, Server, wait_for
from tiny_checkpoint import TinyCheckpoint
from tiny_hybrids import NAMES, settings
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from kvkeep._jobs.convert.checkpoint import Checkpoint
from kvkeep._jobs.convert.families import BY_MODEL_TYPE

PROMPT = torch.randint(256, (45,), generator=torch.Generator().manual_seed(0)).tolist()
STEPS = 4
QUICK = ("gemma3 with vision", "phi4-mini")
ASCII_TOKENS = 94
TOLERANCE = 0.01  # The server's keys and values are in FP16.


@torch.no_grad()
def make(name, **changes):
    """transformers starts norms, biases and D at 0 or 1, and matrices so small that a layer hardly
    counts. Either would hide a mistake."""
    torch.manual_seed(0)
    fields = (settings if name in NAMES else tiny_families.settings)(name, **changes)
    auto = "AutoModelForImageTextToText" if "text_config" in fields else "AutoModelForCausalLM"
    config = transformers.AutoConfig.for_model(**fields)
    model = getattr(transformers, auto).from_config(config).eval()
    for tensor, values in model.state_dict().items():
        if tensor.endswith(("A_log", "dt_bias", "dt_proj.bias")):
            values.uniform_(-3, 0.5)  # Some of the state lasts for the whole prompt.
        elif tensor.endswith("bias"):
            values.normal_(0, 0.2)
        elif values.ndim == 1:
            values.uniform_(0.5, 1.5).sub_(int("gemma" in name))  # Its norms are offsets from 1.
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


def served_steps(path, *flags, prompt=PROMPT):
    """The 20 best log-probabilities, after the prompt and at each step of a greedy reply."""
    with Server(*flags, model=path) as server:
        reply = server.complete(prompt, STEPS, logprobs=20)["choices"][0]["logprobs"]
    return [top.values() for top in reply["top_logprobs"]]


def stock_steps(path, prompt):
    """The same from llama.cpp's own server."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["llama-server", "--offline", "-m", path, "-t", "1", "-np", "1", "--port", str(port)]
    body = {"prompt": prompt, "n_predict": STEPS, "n_probs": 20, "temperature": 0}

    def ask():
        assert server.poll() is None
        try:
            status, reply = Call(("127.0.0.1", port), "POST", "/completion", body).result()
        except ConnectionError:
            return None
        assert status in (200, 503), reply
        return status == 200 and json.loads(reply)

    with subprocess.Popen(command) as server:
        try:
            steps = wait_for(ask)["completion_probabilities"]
        finally:
            server.kill()
    return [[each["logprob"] for each in step["top_logprobs"]] for step in steps]


def largest_difference(model, served):
    return compare(model, served_steps(served))


@torch.no_grad()
def compare(model, steps, prompt=PROMPT):
    tokens, differences = list(prompt), []
    for top in steps:
        logits = model(torch.tensor([tokens]), use_cache=False).logits[0, -1]
        expected = logits.log_softmax(-1).topk(20)
        actual = torch.tensor(sorted(top, reverse=True))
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


def publish(model, name, folder):
    """With config.json as the family's makers spell it."""
    (save(model, folder) / "config.json").write_text(json.dumps(tiny_families.settings(name)))
    return folder


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in tiny_families.NAMES],
)
def test_a_family_with_only_attention_agrees_with_transformers(name, tmp_path, record_property):
    model = make(name)
    converted = convert(publish(model, name, tmp_path / "published"))
    difference = largest_difference(model, converted)
    record_property("largest_difference", difference)
    assert difference < TOLERANCE
    in_memory = convert(save(model, tmp_path / "in memory", save_original_format=False))
    assert in_memory.read_bytes() == converted.read_bytes()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's server")
@pytest.mark.parametrize("name", tiny_families.NAMES)
def test_stock_llama_cpp_agrees_too(name, tmp_path, record_property):
    changes = {}
    if name == "gpt-oss":  # llama.cpp rounds the ends of YaRN's ramp.
        changes["rope_scaling"] = tiny_families.settings(name)["rope_scaling"] | {"truncate": True}
    model, prompt = make(name, **changes), [token % ASCII_TOKENS for token in PROMPT]
    model.get_output_embeddings().weight.data[ASCII_TOKENS:] = 0  # It fails on half a character.
    steps = stock_steps(convert(publish(model, name, tmp_path)), prompt)
    difference = compare(model, steps, prompt)
    record_property("largest_difference", difference)
    assert difference < 2 * TOLERANCE


@pytest.mark.slow
def test_longrope_has_the_short_factors_within_the_original_context(tmp_path):
    model, prompt = make("phi4-mini"), PROMPT[:25]
    steps = served_steps(convert(save(model, tmp_path)), "--max-model-len", 32, prompt=prompt)
    assert compare(model, steps, prompt) < TOLERANCE


@pytest.mark.slow
def test_gemma_3_27b_has_its_own_scale_of_attention(tmp_path):
    model = make("gemma3", num_hidden_layers=62, final_logit_softcapping=None)
    for name, values in model.state_dict().items():
        if "post_" in name:  # Or so many random layers would magnify FP16's rounding.
            values.fill_(-0.95)
    assert largest_difference(model, convert(save(model, tmp_path))) < 2 * TOLERANCE


def test_gpt_oss_converts_with_its_experts_in_mxfp4(tmp_path, record_property):
    model = make("gpt-oss")
    tensors = safetensors.torch.load_file(save(model, tmp_path) / "model.safetensors")
    for name, values in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = values.shape
            shape = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, shape, dtype=torch.uint8)
            values.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    config = tiny_families.settings("gpt-oss", quantization_config={"quant_method": "mxfp4"})
    (tmp_path / "config.json").write_text(json.dumps(config))
    difference = largest_difference(model, convert(tmp_path))
    record_property("largest_difference", difference)
    assert difference < 4 * TOLERANCE  # These products round their inputs to 8 bits.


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
