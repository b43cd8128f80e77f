"""Time to first token of Hugging Face's `generate`, with and without a cached 2,048-token prefix.

Run it with a Python that has kvkeep[transformers]. See docs/library.md.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvkeep
from kvkeep.transformers import ModelCache

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFIX_TOKENS, QUESTION_TOKENS, REPLY_TOKENS = 2048, 16, 17
PREFIXES = 3


def prompt(prefix: int, question: int) -> torch.Tensor:
    def tokens(count: int, seed: int) -> torch.Tensor:
        return torch.randint(100, 40_000, (1, count), generator=torch.Generator().manual_seed(seed))

    return torch.cat([tokens(PREFIX_TOKENS, prefix), tokens(QUESTION_TOKENS, 100 + question)], 1)


def timed(generate: Callable[..., Any], tokens: torch.Tensor) -> tuple[float, float]:
    """Seconds to the first token, and tokens a second after it."""
    times: list[float] = []

    def note(*_: object, **__: object) -> torch.Tensor:
        times.append(time.perf_counter())
        return torch.tensor([False])

    start = time.perf_counter()
    generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        min_new_tokens=REPLY_TOKENS,
        max_new_tokens=REPLY_TOKENS,
        stopping_criteria=[note],
    )
    return times[0] - start, (len(times) - 1) / (times[-1] - times[0])


def measure(folder: Path, dtype: str, first_process: bool) -> dict[str, list[tuple[float, float]]]:
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tiers = kvkeep.Tiers(disk_directory=folder / "kv", disk_bytes="1GiB", state_directory=folder)
    start = time.perf_counter()
    with ModelCache(model, tokenizer, kv_cache_dtype=dtype, tiers=tiers) as cache:
        print(f"Making the cache took {time.perf_counter() - start:.1f} s.", flush=True)
        calls: dict[str, Callable[..., Any]] = {"kvkeep, a new process, from disk": cache.generate}
        if first_process:
            calls = {
                "transformers' own cache": model.generate,
                "kvkeep, first call": cache.generate,
                "kvkeep, second call": cache.generate,
            }
        results: dict[str, list[tuple[float, float]]] = {label: [] for label in calls}
        for prefix in range(PREFIXES):
            for question, (label, generate) in enumerate(calls.items()):
                results[label].append(timed(generate, prompt(prefix, question)))
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kv-cache-dtype", default="f16")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    flags = parser.parse_args()
    results: dict[str, list[tuple[float, float]]] = {}
    with tempfile.TemporaryDirectory(dir=flags.folder) as folder:
        for first_process in (True, False):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                job = process.submit(measure, Path(folder), flags.kv_cache_dtype, first_process)
                results |= job.result()
    for label, runs in results.items():
        seconds, rates = zip(*runs, strict=True)
        print(
            f"{label}: first token in {statistics.median(seconds):.3f} s "
            f"(at most {max(seconds):.3f}), then {statistics.median(rates):.1f} tokens/s"
        )


if __name__ == "__main__":
    main()
