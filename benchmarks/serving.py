"""Speed, sharing and memory of a server with no tiers."""

import contextlib
import json
import random
import subprocess
import threading
import time

from servers import Server, concurrently, percentile, prompt
from setting import BUILD, CONTEXT_TOKENS, KV_BYTES_PER_TOKEN, MIB, Setting, print_table

DECODE_TOKENS = 64
SPEED_ROUNDS = 2


def machine(setting: Setting) -> None:
    """Memory bandwidth and FP32 peak."""
    command = [str(BUILD / "benchmarks/kernels_benchmark"), f"--threads={setting.threads}"]
    command += ["--benchmark_filter=MemoryBandwidth|Fp32Peak", "--benchmark_format=json"]
    output = subprocess.run(command, check=True, capture_output=True).stdout
    bandwidth, peak = json.loads(output)["benchmarks"]
    row = ["", bandwidth["bytes_per_second"] / 1e9, peak["flops_per_second"] / 1e9]
    print_table("Machine", ["Memory reads, GB/s", "FP32 peak, GFLOP/s"], [row])


def _speeds(server: Server, seed: str, length: int) -> list[float]:
    reply = server.complete(prompt(seed, length), DECODE_TOKENS + 1)
    return [length / reply.ttft, DECODE_TOKENS / (reply.seconds - reply.ttft)]


def speed(setting: Setting) -> None:
    """One user, cold prompts. The servers take turns, and each figure is its best."""
    with contextlib.ExitStack() as stack:
        servers = {"kvkeep": stack.enter_context(setting.kvkeep(2 * CONTEXT_TOKENS))}
        servers |= {label: stack.enter_context(setting.peer(label)) for label in setting.peers}
        best = {label: [0.0] * 4 for label in servers}
        for turn in range(SPEED_ROUNDS):
            for label, server in servers.items():
                time.sleep(0.5)  # Until the last server's threads have stopped spinning.
                found = _speeds(server, f"short {turn}", 512) + _speeds(
                    server, f"long {turn}", 4096
                )
                best[label] = list(map(max, best[label], found))
    rows: list[list[object]] = [[label, *figures] for label, figures in best.items()]
    if setting.peers:
        faster = [max(best[label][i] for label in setting.peers) for i in range(4)]
        ratios = [ours / theirs for ours, theirs in zip(best["kvkeep"], faster, strict=True)]
        rows.append(["kvkeep over the faster peer", *ratios])
    columns = ["Prefill of 512", "Decode after 512", "Prefill of 4,096", "Decode after 4,096"]
    print_table("Tokens a second", columns, rows)


def kv_types(setting: Setting) -> None:
    """Decode after 8,000 tokens with each KV type. The servers take turns, best of eight."""
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(setting.kvkeep(CONTEXT_TOKENS, "--kv-cache-dtype", name))
            for name in ("f16", "fp8", "int8", "int4")
        }
        runs: dict[str, list[list[float]]] = {name: [] for name in servers}
        for _ in range(8):
            for name, server in servers.items():
                time.sleep(0.5)
                runs[name].append(_speeds(server, "long", 8000))
    decode = {name: max(decode for _, decode in found) for name, found in runs.items()}
    rows = [[name, runs[name][0][0], rate, rate / decode["f16"]] for name, rate in decode.items()]
    print_table("Tokens a second", ["Prefill of 8,000", "Decode after 8,000", "Over f16"], rows)


def _crowd(server: Server) -> list[object]:
    def ask(user: int) -> tuple[float, int]:
        reply = server.complete(prompt("prefix", 2048) + prompt(f"user {user}", 32), 32)
        return reply.ttft, reply.cached

    start = time.perf_counter()
    waits, cached = zip(*concurrently(ask, range(16), 16), strict=True)
    return [percentile(waits, 0.95), time.perf_counter() - start, sum(cached)]


def shared(setting: Setting) -> None:
    """Sixteen users arrive together with one cold 2,048-token prefix, in a pool of 4,096."""
    with setting.kvkeep(4096) as server:
        before = server.metrics()("kvkeep_computed_tokens_total")
        rows = [["kvkeep", *_crowd(server)]]
        computed = server.metrics()("kvkeep_computed_tokens_total") - before
    for label in setting.peers:
        with setting.peer(label) as server:
            rows.append([label, *_crowd(server)])
    print_table("Shared prefix", ["p95 TTFT, s", "Total, s", "Cached tokens reported"], rows)
    own_tokens = 16 * (32 + 31)
    print(f"kvkeep computed the prefix {(computed - own_tokens) / 2048:.3g} times.\n")


def _chat(server: Server, user: int) -> list[range]:
    """One conversation. Returns the context lengths at which it decoded."""
    generator = random.Random(user)
    length = 200
    contexts = []
    for _ in range(generator.randint(1, 6)):
        length += generator.randint(20, 200)
        answer = generator.randint(50, 300)
        history = prompt("system", 200) + prompt(f"chat {user}", length - 200)
        server.complete(history, answer)
        contexts.append(range(length, length + answer))
        length += answer
    return contexts


def waste(setting: Setting) -> None:
    """KV memory that is held and unused, sampled while twelve users chat."""
    held = unfilled = 0.0
    done = threading.Event()

    def sample(server: Server) -> None:
        nonlocal held, unfilled
        while not done.wait(0.1):
            metric = server.metrics()
            held += metric("kvkeep_kv_cache_bytes", "held")
            unfilled += metric("kvkeep_kv_cache_unfilled_bytes")

    with setting.kvkeep(4 * CONTEXT_TOKENS) as server:
        sampler = threading.Thread(target=sample, args=[server], daemon=True)
        sampler.start()
        chats = concurrently(lambda user: _chat(server, user), range(12), 12)
        done.set()
        sampler.join()
    contexts = [length for chat in chats for turn in chat for length in turn]
    mean = sum(contexts) / len(contexts)
    rows = [
        ["kvkeep's part-filled blocks", 100 * unfilled / held],
        [f"Reserving {CONTEXT_TOKENS:,} tokens a request", 100 * (1 - mean / CONTEXT_TOKENS)],
    ]
    print_table(f"Chats with a mean context of {mean:.0f}", ["KV memory wasted, %"], rows)


def memory(setting: Setting) -> None:
    """Peak resident memory, with the pool full and the largest batch of sequences."""
    pool_tokens = 4096
    with setting.kvkeep(pool_tokens) as server:
        concurrently(lambda user: server.complete(prompt(str(user), 24), 24), range(64), 64)
        server.complete(prompt("long", pool_tokens - 1), 1)
        messages = [{"role": "user", "content": "Hello"}]
        with server.request("/v1/chat/completions", {"messages": messages, "max_tokens": 4}):
            peak = server.peak_memory_bytes()
    weights, pool = setting.model.stat().st_size, pool_tokens * KV_BYTES_PER_TOKEN
    row = ["kvkeep and its template worker", peak, weights, pool, peak - weights - pool]
    sizes = [cell / MIB if isinstance(cell, int) else cell for cell in row]
    print_table("MiB", ["Peak resident", "Weights", "KV budget", "The rest"], [sizes])
