"""Admission under overload, shared branches, and many streams."""

import itertools
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from servers import Server, percentile, poisson_waits, prompt, running
from setting import BUILD, KV_BYTES_PER_TOKEN, MIB, Setting, print_table

POOL_TOKENS = 4096
BACKGROUND_CLIENTS = 12  # Of 1,024 tokens each: three times the pool.
INTERACTIVE_REQUESTS = 40
INTERACTIVE_RATE = 0.9  # A second.


def _interactive_waits(server: Server) -> list[float]:
    time.sleep(2)
    prompts = [prompt(f"user {user}", 256) for user in range(INTERACTIVE_REQUESTS)]
    return poisson_waits(server, INTERACTIVE_RATE, prompts, 16)


def _under_background_load(server: Server, clients: int) -> list[object]:
    done = threading.Event()
    outcomes: list[bool] = []

    def work(client: int) -> None:
        for job in itertools.count():
            try:
                server.complete(prompt(f"batch {client} {job}", 960), 64, priority=1)
                outcomes.append(True)
            except OSError:
                if done.is_set():
                    return
                outcomes.append(False)

    with ThreadPoolExecutor(BACKGROUND_CLIENTS) as threads:
        try:
            threads.map(work, range(clients))
            waits = _interactive_waits(server)
            preemptions = int(server.metrics()("vllm:num_preemptions_total"))
        finally:
            done.set()
            server.process.kill()
    times = [percentile(waits, 0.5), percentile(waits, 0.95)]
    return [*times, outcomes.count(True), outcomes.count(False), preemptions]


def classes(setting: Setting) -> None:
    """Interactive requests beside background demand of three times the pool."""
    rows = []
    for label, clients, policy in [
        ("No background work", 0, "priority"),
        ("With it", BACKGROUND_CLIENTS, "priority"),
        ("With it, classes off", BACKGROUND_CLIENTS, "fcfs"),
    ]:
        with setting.kvkeep(POOL_TOKENS, "--scheduling-policy", policy) as server:
            rows.append([label, *_under_background_load(server, clients)])
    columns = ["p50 TTFT, s", "p95 TTFT, s", "Background done", "Failed", "Preemptions"]
    print_table("Interactive requests", columns, rows)


def beams(setting: Setting) -> None:
    """The most blocks that a beam search of 32 tokens holds, on a 2,048-token prompt."""
    peaks = []
    with setting.kvkeep(POOL_TOKENS) as server, ThreadPoolExecutor(1) as thread:
        for width in (1, 8):
            extra = {"use_beam_search": True, "best_of": width}
            search = thread.submit(server.complete, prompt("beams", 2048), 32, **extra)
            peak = 0.0
            while not search.done():
                peak = max(peak, server.metrics()("kvkeep_kv_cache_bytes", "held"))
                time.sleep(0.002)
            search.result()
            peaks.append(peak / KV_BYTES_PER_TOKEN / 16)
    print_table("Blocks held", ["One beam", "Eight", "Ratio"], [["", *peaks, peaks[1] / peaks[0]]])


def streams(setting: Setting) -> None:
    """Ten waves of 1,000 streams that are all open at once, on a tiny generated model."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    command = [BUILD / "kvkeep", "serve", BUILD / "models/llama.gguf", "--threads", 1]
    rows = []
    with running([*command, "--kv-cache-memory", "8MiB"]) as server:
        for wave in range(10):
            whole = server.complete_at_once([prompt(f"{wave} {i}", 40) for i in range(1000)], 8)
            rows.append([1000 * (wave + 1), 1000 - whole, server.memory_bytes() / MIB])
    print_table("Requests so far", ["Lost in this wave", "Resident, MiB"], rows)
