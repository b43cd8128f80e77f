#!/usr/bin/env python3
"""Builds the CUDA kernels, checks them on a GPU, and times them beside PyTorch.

Needs only nvcc, CMake and PyTorch, and no network. The exit status is 0 if every check passes, 1 if
one does not, and 77 if the build worked but there is no GPU. A missed speed target is only printed.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
SKIPPED = 77
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
HEADS, KV_HEADS, DIM = 32, 8, 128
TARGET_SHARE = 0.8
TARGETS = ("decode f16", "swap out pinned", "swap in pinned")


def run(*command: str | Path) -> int:
    print("+", *command, flush=True)
    if shutil.which(command[0]) is None:
        print(f"{command[0]} was not found")
        return 1
    return subprocess.run(command, check=False).returncode


def build(folder: Path) -> bool:
    jobs = str(len(os.sched_getaffinity(0)))
    return not (
        run("cmake", "-S", HERE, "-B", folder) or run("cmake", "--build", folder, "-j", jobs)
    )


def time_baselines(batch: int, tokens: int) -> dict[str, float]:
    """Attention in seconds a layer, and copies in bytes a second."""
    import torch

    def seconds(call: Callable[[], object], count: int = 10) -> float:
        times = []
        for _ in range(8):
            start = time.perf_counter()
            for _ in range(count):
                call()
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) / count)
        return statistics.median(times[1:])

    def attention(sequences: int, queries: int) -> float:
        q, k, v = (
            torch.randn(sequences, heads, length, DIM, dtype=torch.float16, device="cuda")
            for heads, length in ((HEADS, queries), (KV_HEADS, tokens), (KV_HEADS, tokens))
        )
        sdpa = torch.nn.functional.scaled_dot_product_attention
        if queries > 1:
            return seconds(lambda: sdpa(q, k, v, is_causal=True, enable_gqa=True))
        # Passing a group's heads as rows reads each key once, whatever back end is chosen.
        rows = q.view(sequences, KV_HEADS, HEADS // KV_HEADS, DIM)
        return min(
            seconds(lambda: sdpa(q, k, v, enable_gqa=True)), seconds(lambda: sdpa(rows, k, v))
        )

    size = 1 << 30
    source, target = torch.randint(256, (2, size), dtype=torch.uint8, device="cuda")
    pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    return {
        "decode": attention(batch, 1),
        "prefill": attention(1, tokens),
        "device copy": 2 * size / seconds(lambda: target.copy_(source)),  # Read and written.
        "swap out": size / seconds(lambda: pinned.copy_(source, non_blocking=True), 2),
        "swap in": size / seconds(lambda: target.copy_(pinned, non_blocking=True), 2),
    }


def describe(name: str, size: int, seconds: float, baselines: dict[str, float]) -> str:
    rate = size / seconds
    line = f"{name:<22}{seconds * 1e6:>11,.1f} us{rate / 1e9:>10,.1f} GB/s"
    kind = name.rpartition(" ")[0]
    if kind in ("decode", "prefill"):
        line += f"  {baselines[kind] / seconds:.2f} times SDPA's speed"
    if kind in ("decode", "block", "swap out", "swap in"):
        share = rate / baselines[kind if kind.startswith("swap") else "device copy"]
        line += f"  {share:.0%} of copy bandwidth"
        if name in TARGETS:
            line += f" (target {TARGET_SHARE:.0%}: {'met' if share >= TARGET_SHARE else 'MISSED'})"
    return line


def benchmark(program: Path, batch: int, tokens: int, layers: int) -> bool:
    command = [str(part) for part in (program, batch, tokens, layers)]
    timed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if timed.returncode:
        return False
    baselines = time_baselines(batch, tokens)
    print(f"Batch {batch}, {tokens:,} tokens, {layers} layers. Kernels' times are for one layer.")
    for name, value in baselines.items():
        sdpa = name in ("decode", "prefill")
        print(f"PyTorch {name}:", f"{value * 1e6:,.1f} us" if sdpa else f"{value / 1e9:,.1f} GB/s")
    for line in timed.stdout.splitlines():
        result = json.loads(line)
        print(describe(result["name"], result["bytes"], result["seconds"], baselines))
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build-dir", type=Path, default=HERE.parents[2] / "build" / "gpu")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=32, help="each takes 512 MiB by default")
    args = parser.parse_args()
    folder = args.build_dir.resolve()
    if not build(folder):
        return 1

    status = run(folder / "cuda_checks", "--large")
    if status == SKIPPED:
        print("Built. SKIPPED: the checks, compute-sanitizer and the benchmark need a GPU.")
        return SKIPPED
    passed = {
        "checks": status == 0,
        "benchmark": benchmark(folder / "cuda_benchmark", args.batch, args.tokens, args.layers),
    }
    # One check asks for too much memory on purpose, and all of them test what calls return.
    sanitizer = ("compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no")
    for tool in SANITIZER_TOOLS:
        passed[tool] = run(*sanitizer, "--tool", tool, folder / "cuda_checks") == 0
    for name, ok in passed.items():
        print("ok    " if ok else "FAILED", name)
    return 0 if all(passed.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
