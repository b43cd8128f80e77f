"""The simulation of `kvkeep replay` against the server that it simulates."""

import itertools
import json
import random
import statistics
import time

from servers import Server, concurrently, percentile, prompt
from setting import BUILD, KV_BYTES_PER_TOKEN, Setting, output_of, print_table

DOCUMENTS = 4
DOCUMENT_TOKENS = 320
QUESTION_TOKENS = 32
REPLY_TOKENS = 8
REQUESTS = 100
RATE = 1.8  # A second.
POOLS = {"Holds every document": 4096, "Holds two": 1024}  # Tokens.
TIMED_LENGTHS = (32, 768, 32, 768, 32)

type Timing = tuple[int, float, float]  # A prompt's tokens; prefill and decode in tokens a second.


def _time_cold_prompts(setting: Setting) -> list[Timing]:
    """On a server of its own, so that they leave nothing in the cache under test."""
    timings = []
    with setting.kvkeep(4096) as server:
        for index, length in enumerate(TIMED_LENGTHS):
            time.sleep(0.3)  # Most requests find the cores asleep, which makes them slower.
            times = server.complete(prompt(f"timed {index}", length), 17).token_times
            timings.append((length, length / times[0], 16 / (times[-1] - times[0])))
    return timings


def _speed_flags(timings: list[Timing]) -> list[str]:
    flags = []
    for length in set(TIMED_LENGTHS):
        columns = zip(*(timing for timing in timings if timing[0] == length), strict=True)
        flags += ["--speed", ",".join(f"{statistics.median(column):.1f}" for column in columns)]
    return flags


def _measured_waits(server: Server) -> list[float]:
    """Each document comes once, a second apart, and then at random, at Poisson times."""
    generator = random.Random(1)
    gaps = [1 if i <= DOCUMENTS else generator.expovariate(RATE) for i in range(REQUESTS)]
    documents = [i if i < DOCUMENTS else generator.randrange(DOCUMENTS) for i in range(REQUESTS)]
    start = time.perf_counter()

    def ask(request: tuple[float, int]) -> float:
        due, document = request
        tokens = prompt(f"document {document}", DOCUMENT_TOKENS) + prompt(f"{due}", QUESTION_TOKENS)
        time.sleep(max(0, start + due - time.perf_counter()))
        return server.complete(tokens, REPLY_TOKENS).ttft

    requests = list(zip(itertools.accumulate(gaps), documents, strict=True))
    return concurrently(ask, requests, REQUESTS)


def simulated(setting: Setting) -> None:
    """Simulated TTFT beside the measured, with a pool on each side of the cliff."""
    rows = []
    timings = _time_cold_prompts(setting)
    for label, pool_tokens in POOLS.items():
        log = setting.scratch / f"requests-{pool_tokens}.jsonl"
        with setting.kvkeep(pool_tokens, "--request-log", log, warm_up=False) as server:
            waits = _measured_waits(server)
            metrics = server.metrics()
        before, timings = timings, _time_cold_prompts(setting)
        command = [BUILD / "kvkeep", "replay", log, "--model", setting.model, "--json"]
        command += ["--kv-cache-memory", pool_tokens * KV_BYTES_PER_TOKEN]
        command += _speed_flags(before + timings)
        report = json.loads(output_of(*command))
        result = report["simulation"]["results"][0]
        hits = metrics("vllm:prefix_cache_hits_total") / metrics("vllm:prefix_cache_queries_total")
        measured = [1000 * percentile(waits, share) for share in (0.5, 0.95)]
        rows.append([f"{label}: measured", hits, *measured, ""])
        p50, p95 = result["ttft_ms"]["p50"], result["ttft_ms"]["p95"]
        rows.append(["Simulated", result["hit_rate"], p50, p95, f"{p95 / measured[1] - 1:+.0%}"])
    print_table("Pool", ["Hit rate", "p50 TTFT, ms", "p95 TTFT, ms", "Error of p95"], rows)
