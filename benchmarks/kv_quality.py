"""What lossy KV costs, on real weights and a text that the calibration never saw."""

import json
import re
import subprocess
from pathlib import Path

import models
from setting import BUILD, MODEL, Setting, output_of, print_table, pull

F16_MODEL = MODEL.replace(":Q8_0", ":F16")
DTYPES = "fp8,int8,int8/int4,int4"
PEER_TYPES = ("q8_0", "q4_0")


def kvkeep_rows(setting: Setting, model: Path, chunks: int, tokens: int) -> list[list[object]]:
    command = [BUILD / "kvkeep", "quality", model, "--text", setting.text, "--json"]
    command += ["--chunks", chunks, "--chunk-tokens", tokens, "--no-retrieval"]
    command += ["--kv-cache-dtype", DTYPES, "--threads", setting.threads]
    return [
        [
            row["kv_cache_dtype"],
            row["tokens_ratio"],
            row["kl_divergence"],
            f"{row['top_token_agreement']:.1%}",
            f"{row['perplexity']:.2f}",
        ]
        for row in json.loads(output_of(*command))["settings"]
    ]


def llama_cpp_rows(setting: Setting, model: Path, chunks: int, tokens: int) -> list[list[object]]:
    """llama-perplexity keeps the 16-bit run's logits in a file of 100 KB a scored token."""
    logits = setting.scratch / "logits"

    def run(*flags: object) -> str:
        command: list[object] = [setting.llama_perplexity, "-m", model, "-f", setting.text]
        command += ["-fa", "on"]
        command += ["-c", tokens, "-b", min(tokens, 2048), "--chunks", chunks]
        command += ["-t", setting.threads, "--kl-divergence-base", logits, *flags]
        return subprocess.check_output(list(map(str, command)), stderr=subprocess.STDOUT, text=True)

    run()
    rows: list[list[object]] = []
    for name in PEER_TYPES:
        output = run("--kl-divergence", "-ctk", name, "-ctv", name)
        kl, same, perplexity = (
            float(re.findall(rf"^{label}\s*:\s*(\S+)", output, re.MULTILINE)[0])
            for label in (r"Mean\s+KLD", "Same top p", r"Mean PPL\(Q\)")
        )
        bits = int(name[1]) + 0.5  # A 16-bit scale for 32 values.
        rows.append([f"llama.cpp {name}", 16 / bits, kl, f"{same:.1f}%", f"{perplexity:.2f}"])
    return rows


def compare(setting: Setting, title: str, model: Path, chunks: int = 4, tokens: int = 1024) -> None:
    rows = kvkeep_rows(setting, model, chunks, tokens)
    if setting.llama_perplexity:
        rows += llama_cpp_rows(setting, model, chunks, tokens)
    print_table(title, ["Tokens", "KL divergence", "Top token", "Perplexity"], rows)


def quality(setting: Setting) -> None:
    """Each KV setting against f16, on four chunks of 1,024 tokens of --text."""
    compare(setting, "SmolLM2", pull(F16_MODEL))


def quality_outliers(setting: Setting) -> None:
    """The same, with four key channels of each head 16 times as large."""
    model = setting.scratch / "outliers.gguf"
    models.plant_outliers(pull(F16_MODEL), model)
    compare(setting, "SmolLM2 with outliers", model)


def quality_long(setting: Setting) -> None:
    """The same, on one chunk of 8,000 tokens."""
    compare(setting, "SmolLM2 at 8,000 tokens", pull(F16_MODEL), chunks=1, tokens=8000)


def quality_gpt2(setting: Setting) -> None:
    """The same, on GPT-2."""
    model = setting.scratch / "gpt2.gguf"
    models.convert_gpt2(model)
    compare(setting, "GPT-2", model)


SCENARIOS = [quality, quality_outliers, quality_long, quality_gpt2]
