"""`kvkeep plan`, and that `serve` allocates what it says."""

import html
import json
import shlex

import gguf
import pytest
from harness import BLOCK, LLAMA, MODELS, run, tokens

CONTEXT = 208
FOUR_CARDS = ["--context", 4096, "--gpus", 4, "--headroom", 0.1]
QWEN3 = {
    "model_type": "qwen3",
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "hidden_size": 1024,
    "head_dim": 128,
}


def report(*arguments):
    result = run("plan", *arguments)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def plan(*arguments):
    return json.loads(report(*arguments, "--json"))


def error(*arguments):
    result = run("plan", *arguments)
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", ["--block-size", 64]),
        ("llama", ["--kv-cache-dtype", "int8"]),
        ("llama-split-00001-of-00002", []),
        *((name, []) for name in ["qwen3", "gpt2", "phi3", "gemma2", "gemma3", "gpt-oss"]),
        *((name, []) for name in ["llama4", "deepseek2", "deepseek2-expanded"]),
        *((name, []) for name in ["jamba", "lfm2", "granitehybrid", "nemotron_h"]),
        ("qwen3next", ["--kv-cache-dtype", "int8"]),
    ],
)
def test_the_planned_memory_is_the_least_that_serves_the_context(serve, name, flags):
    model = MODELS / f"{name}.gguf"
    planned = plan(model, "--context", CONTEXT, "--max-num-batched-tokens", 32, *flags)
    command = shlex.split(planned["settings"]["kvkeep"][0])
    assert command[:3] == ["kvkeep", "serve", str(model)]

    def context(*less):
        server = serve(*command[3:], *less, model=model)
        return server.get("/v1/models")[1]["data"][0]["max_model_len"]

    assert context() == CONTEXT
    assert context("--kv-cache-memory", planned["total_bytes"] - 1) < CONTEXT


@pytest.mark.parametrize("name", ["mamba2", "granitehybrid"])
def test_a_checkpoint_takes_what_was_planned(serve, name):
    model = MODELS / f"{name}.gguf"
    planned = plan(model, "--context", BLOCK)
    assert "A hit needs a checkpoint" in planned["settings"]["kvkeep"][1]
    server = serve(model=model)
    server.complete(tokens(0, BLOCK + 1), 1)
    kept = server.wait_until_idle()["kvkeep_kv_cache_bytes/cached"]
    assert kept == planned["total_bytes"]
    assert kept == planned["checkpoint_bytes"] + BLOCK * planned["bytes_per_token"]


def test_one_state_serves_any_context_of_a_model_with_no_attention(serve):
    model = MODELS / "mamba.gguf"
    planned = plan(model, "--kv-cache-dtype", "int8")
    command = shlex.split(planned["settings"]["kvkeep"][0])
    server = serve(*command[3:], model=model)
    assert server.get("/v1/models")[1]["data"][0]["max_model_len"] == planned["model_max_context"]
    assert server.complete(tokens(0, 40), 20)["usage"]["completion_tokens"] == 20
    less = run("serve", model, "--port", 0, "--kv-cache-memory", planned["total_bytes"] - 1)
    assert less.returncode == 1 and "too small" in less.stderr


def test_only_the_header_of_a_gguf_is_read(tmp_path):
    reader = gguf.GGUFReader(LLAMA)
    (tmp_path / "head").write_bytes(LLAMA.read_bytes()[: reader.data_offset])
    assert plan(tmp_path / "head")["weight_bytes"] == sum(t.n_bytes for t in reader.tensors)
    (tmp_path / "cut.gguf").write_bytes(LLAMA.read_bytes()[:100])
    assert "cannot read the header" in error(tmp_path / "cut.gguf")


def test_a_config_is_read_from_a_file_or_a_folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3))
    assert plan(tmp_path)["bytes_per_token"] == 114_688
    assert plan(tmp_path / "config.json", "--gpus", 2)["bytes_per_token_per_gpu"] == 57_344
    assert "give --weights" in error(tmp_path, "--gpu", "H100")
    assert "No such file" in error(tmp_path / "typo.json")
    assert "llama-3-70b" in error("llama-3-71b")


@pytest.mark.parametrize(("unit", "other", "users"), [("GiB", "GB", 129), ("GB", "GiB", 120)])
def test_a_report_keeps_to_one_unit(unit, other, users):
    flags = ["llama-3-70b", *FOUR_CARDS, "--gpu-memory", f"80{unit}", "--weights", f"140{unit}"]
    assert plan(*flags)["max_users"] == users
    text = report(*flags, "--units", unit)
    assert f"4 x 80.0 {unit}" in text
    assert other not in text


@pytest.mark.parametrize(
    ("flags", "fits", "verdict"),
    [
        ("--gpu H100 --gpus 4 --users 62", True, "Fits: 62 users of 8,192 tokens on 4 x H100, "),
        ("--gpu H100 --gpus 4 --users 64", False, "room for 62 users. It takes 8 x H100, as 2 "),
        ("--gpu H100", False, "the weights leave no room. It takes 2 x H100, in tensor parallel."),
        ("--gpu H100 --gpus 8 --tensor-parallel-size 1", False, "It takes 2 x H100"),
        ("--gpu-memory 1GiB", False, "No number of these cards will do."),
        ("--kv-cache-memory 4GiB --users 2", False, "1 user. It takes 5.00 GiB of KV memory."),
        ("--users 2", None, "It takes 5.00 GiB of KV memory for 2 users"),
        ("--context 9000", None, "9,000 tokens (the model stops at 8,192)"),
    ],
)
def test_the_first_line_is_the_verdict(flags, fits, verdict):
    first = report("llama-3-70b", *flags.split()).splitlines()[0]
    assert verdict in first
    assert first.startswith("Does not fit: ") == (fits is False)
    planned = plan("llama-3-70b", *flags.split())
    assert (planned["verdict"], planned["fits"]) == (first, fits)


def test_restoring_is_compared_with_recomputing():
    def disk(*flags):
        return plan("llama-3-70b", "--gpu", "H200", *flags)["restore"]["sources"][-1]

    flags = ["--weight-dtype", "fp8"]
    restore = plan("llama-3-70b", "--gpu", "H200", *flags)["restore"]
    assert restore["assumptions"]["disk_bandwidth"] == 3e9
    tie = restore["break_even_disk_bandwidth"]
    assert disk(*flags, "--disk-bandwidth", tie + 1000)["beats_recompute"] is True
    assert disk(*flags, "--disk-bandwidth", tie - 1000)["beats_recompute"] is False
    assert "never" in report("llama-3-70b", "--gpu", "H200", "--disk-bandwidth", "1MB")
    assert "if prefill is below" in report("llama-3-70b", "--gpu-memory", "200GB")
    assert "--disk-bandwidth is a size for each" in error("llama-3-70b", "--disk-bandwidth", 3)


def test_the_page_does_not_overwrite_the_model(tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(QWEN3))
    for model in (config, tmp_path):
        assert "would overwrite" in error(model, "--html", config)
    assert json.loads(config.read_text()) == QWEN3


def test_a_name_stays_text_in_the_page_and_in_commands(tmp_path):
    folder = tmp_path / "<b>it's $(here)"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(QWEN3))
    settings = plan(folder, "--html", tmp_path / "plan.html")["settings"]
    assert shlex.split(settings["vllm"][0])[2] == str(folder)
    page = (tmp_path / "plan.html").read_text()
    assert "<svg" in page
    assert str(folder) in html.unescape(page)
    assert "<b>" not in page
