"""`kvkeep plan`, and that `serve` allocates what it says."""

import html
import json
import shlex

import gguf
import pytest
from harness import LLAMA, MODELS, run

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


def test_only_the_header_of_a_gguf_is_read(tmp_path):
    reader = gguf.GGUFReader(LLAMA)
    (tmp_path / "head").write_bytes(LLAMA.read_bytes()[: reader.data_offset])
    assert plan(tmp_path / "head")["weight_bytes"] == sum(t.n_bytes for t in reader.tensors)
    (tmp_path / "cut.gguf").write_bytes(LLAMA.read_bytes()[:100])
    assert "cannot read the header" in error(tmp_path / "cut.gguf")
    assert "no KV cache" in error(MODELS / "mamba.gguf")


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


def test_the_settings_are_those_of_the_plan():
    flags = [*FOUR_CARDS, "--gpu-memory", "80GiB", "--weights", "140GiB", "--ram-cache", "64GiB"]
    settings = plan("llama-3-70b", *flags)["settings"]
    assert settings["vllm"] == [
        "vllm serve meta-llama/Meta-Llama-3-70B-Instruct --tensor-parallel-size 4 "
        "--max-model-len 4096 --enable-prefix-caching --gpu-memory-utilization 0.944 "
        "--max-num-seqs 129 --kv-offloading-size 64 --kv-offloading-backend native"
    ]
    assert "free_gpu_memory_fraction: 0.900" in settings["tensorrt_llm"][0]
    assert "NIM_TENSOR_PARALLEL_SIZE=4" in settings["nim"]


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
