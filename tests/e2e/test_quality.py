"""`kvkeep quality`, and what `serve` does about the loss of a KV setting."""

import functools
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import make_models
import pytest
from harness import KV_BYTES_PER_TOKEN, LLAMA, MODELS, run, wait_for

QUICK = ("--threads", 1, "--chunks", 1, "--chunk-tokens", 128, "--no-retrieval")
WORDS = ["the", "mill", "river", "grain", "café", "turns", "slowly,", "until", "dawn.\n", "1288"]
TEXT = " ".join(random.Random(1).choices(WORDS, k=400))


def quality(*flags, model=LLAMA):
    result = run("quality", model, "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def by_name(results):
    return {setting["kv_cache_dtype"]: setting for setting in results["settings"]}


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT)
    return path


def test_every_setting_gets_every_figure():
    results = quality("--threads", 1, "--chunks", 1, "--retrieval-tokens", 1024)
    settings = by_name(results)
    assert list(settings) == ["f16", "fp8", "int8", "int8/int4", "int4"]
    # Two layers of two heads, whose keys and values have 32 elements and a scale.
    assert [s["bytes_per_token"] for s in settings.values()] == [512, 272, 272, 208, 144]
    assert settings["f16"]["bytes_per_2048_tokens"] == 2048 * KV_BYTES_PER_TOKEN
    assert settings["int4"]["tokens_ratio"] == pytest.approx(128 * 2 / (2 + 127))  # Of 4 KiB.
    kl = {name: setting["kl_divergence"] for name, setting in settings.items()}
    assert 0 == kl["f16"] < kl["int8"] < kl["fp8"] < kl["int8/int4"] < kl["int4"]
    assert 1 == settings["f16"]["top_token_agreement"] > settings["int4"]["top_token_agreement"]
    assert results["scored_tokens"] == 511
    assert settings["int4"]["retrieval"]["facts"] == 16


def test_the_table_shows_what_the_json_holds():
    flags = (*QUICK, "--kv-cache-dtype", "INT4, int4/int4,auto")
    int4 = quality(*flags)["settings"][1]
    header, _, row, blank, *_ = run("quality", LLAMA, *flags).stdout.splitlines()
    assert "KL divergence" in header and "Retrieval" not in header and blank == ""
    assert row.split()[:4] == ["int4", "144", "1.98x", f"{int4['kl_divergence']:.6f}"]


@pytest.mark.parametrize("name", ["llama", "regex-tokenizer"])  # The second adds BOS.
def test_perplexity_is_that_of_llama_perplexity(text, name):
    model = MODELS / f"{name}.gguf"
    command = [Path(sys.executable).with_name("llama-perplexity"), "-m", model, "-f", text]
    command += ["-c", "256", "-b", "256", "--chunks", "3", "-t", "1"]
    run_stock = functools.partial(subprocess.check_output, stderr=subprocess.STDOUT, text=True)
    # It may exit before its logging thread has written the last line.
    stock = wait_for(lambda: re.search(r"PPL = ([\d.]+)", run_stock(command)))
    flags = ("--text", text, "--chunks", 3, "--chunk-tokens", 256, "--kv-cache-dtype", "f16")
    ours = quality(*QUICK, *flags, model=model)["settings"][0]["perplexity"]
    assert ours == pytest.approx(float(stock[1]), rel=0.005)


def test_a_text_as_windows_saves_it_gives_the_same_figures(text):
    flags = (*QUICK, "--text", text, "--kv-cache-dtype", "int4")
    plain = quality(*flags)
    text.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert quality(*flags) == plain


def test_defaults_shrink_to_a_short_text_and_a_short_context(text):
    text.write_text(TEXT[:300])
    results = quality("--text", text, "--kv-cache-dtype", "f16", model=MODELS / "gpt2.gguf")
    assert results["chunks"] == 1 and 100 < results["chunk_tokens"] < 300
    assert results["retrieval_tokens"] == 1024


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (b"", (), "has 0 tokens, but 64 are needed"),
        (TEXT.encode(), ("--chunks", 9, "--chunk-tokens", 1000), "but 9000 are needed"),
        (TEXT.encode(), ("--chunk-tokens", 9000), "the model's context is 8192"),
        (TEXT.encode(), ("--kv-cache-dtype", "int8,q4_0"), '"q4_0", but must be'),
        (TEXT.encode("utf-16"), (), "not UTF-8"),
        (TEXT.encode("latin-1"), (), "not UTF-8"),
    ],
    ids=["empty", "short", "context", "dtype", "utf-16", "latin-1"],
)
def test_bad_input_is_named(text, content, flags, cause):
    text.write_bytes(content)
    result = run("quality", LLAMA, "--text", text, *flags)
    assert (result.returncode, result.stdout) == (1, "")
    assert cause in result.stderr


def model_with_context(folder, tokens):
    builder = make_models.Builder(folder / "model.gguf", "llama")
    make_models.dense(builder, context=tokens)
    builder.write()
    return folder / "model.gguf"


def test_a_short_context_is_not_blamed_on_the_text(tmp_path):
    result = run("quality", model_with_context(tmp_path, 40))
    assert result.returncode == 1 and "the model's context is 40 tokens" in result.stderr


def test_quantised_kv_takes_no_memory_for_positions_that_are_never_reached(serve, tmp_path):
    """A table of the turning means at all these positions would take a GiB."""
    flags = "--kv-cache-dtype", "int8", "--kv-window", 64
    server = serve(*flags, model=model_with_context(tmp_path, 1 << 27))
    assert server.complete([1] * 300, 2)["usage"]["completion_tokens"] == 2
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) < 1 << 20


def measured_kl(log):
    return float(re.search(r"KL divergence ([\d.e-]+),", log)[1])


def test_a_setting_past_the_bound_is_refused_with_a_way_to_insist(serve):
    flags = ("--kv-cache-dtype", "int4")
    refused = run("serve", LLAMA, "--port", 0, *flags, "--kv-max-kl", 0.001)
    assert refused.returncode == 1 and "Measuring KV loss" in refused.stderr
    insist = re.search(r"insist with (--kv-max-kl) (\S+)", refused.stderr).groups()
    log = serve(*flags, *insist).log()
    assert "as measured before" in log and "Measuring KV loss" not in log
    assert measured_kl(log) == measured_kl(refused.stderr) > 0.05
    assert "warning: int4 KV changes this model's answers" in log


def test_an_adopted_fingerprint_brings_its_fit_and_is_given_none(serve):
    flags = ("--kv-cache-dtype", "fit", "--kv-max-kl", 0.03)
    plain = serve()
    if "SSE2" not in run("serve", "--help").stdout or "SSE2" in plain.log():
        pytest.skip("this machine has one instruction set")
    adopting = (*flags, "--instruction-set", "sse2", "--numerics-id", plain.fingerprint())
    early = serve(*adopting).log()
    own = serve(*flags).log()
    assert "Fitting the KV format" in early and "Fitting the KV format" in own
    calibrations = Path(os.environ["KVKEEP_HOME"], "calibrations").iterdir()
    assert len(list(calibrations)) == 2

    for record in Path(os.environ["KVKEEP_HOME"], "quality").iterdir():
        record.unlink()
    serve(*flags)
    late = serve(*adopting)
    assert "as measured before" in late.log() and late.fingerprint() != plain.fingerprint()


def test_16_bit_kv_is_not_measured(server):
    assert "KV loss" not in server.log()


def test_fit_meets_its_bound_and_survives_a_damaged_record(serve):
    model = MODELS / "gemma3.gguf"
    int4 = measured_kl(serve("--kv-cache-dtype", "int4", model=model).log())
    flags = ("--kv-cache-dtype", "fit", "--kv-max-kl", int4 / 3)

    def start():
        server = serve(*flags, model=model)
        assert 'cache_dtype="fit"' in server.get("/metrics")[1]
        log = server.log()
        assert 0 < measured_kl(log) <= int4 / 3
        return "Fitting" in log, re.search(r"KV fit .*", log)[0]

    searched, layers = start()
    assert searched and "int4" in layers and "int8" in layers
    assert start() == (False, layers)
    for record in Path(os.environ["KVKEEP_HOME"], "quality").iterdir():
        record.write_text(record.read_text().replace("int8", "int4"))
    assert start() == (True, layers)


def test_a_latent_is_measured_and_fitted_as_one_vector():
    model = MODELS / "deepseek2.gguf"
    settings = by_name(quality(*QUICK, model=model))
    # Two layers, each with one vector of 80 elements and a scale.
    assert [settings[name]["bytes_per_token"] for name in ("f16", "int8", "int4")] == [320, 164, 84]
    assert 0 < settings["int8"]["kl_divergence"] < settings["int4"]["kl_divergence"]
    flags = ("--kv-cache-dtype", "fit", "--kv-max-kl", settings["int4"]["kl_divergence"] / 3)
    fit = by_name(quality(*QUICK, *flags, model=model))["fit"]
    assert 84 < fit["bytes_per_token"] < 320 and "/" not in "".join(fit["layers"])


def test_a_file_that_expands_its_latent_gets_a_warning(serve):
    assert "latent attention" in serve(model=MODELS / "deepseek2-expanded.gguf").log()
    assert "latent attention" not in serve(model=MODELS / "deepseek2.gguf").log()
