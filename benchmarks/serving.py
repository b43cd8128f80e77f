"""The machine's limits, and the KV types and memory of a server with no tiers."""

import contextlib
import operator
import random
import threading
from collections.abc import Iterator
from statistics import median

from beside_peers import speeds
from servers import Server, concurrently, prompt
from setting import CONTEXT_TOKENS, KV_BYTES_PER_TOKEN, MIB, Setting, print_table


def machine(setting: Setting) -> None:
    """Memory bandwidth and FP32 peak."""
    reads, peak = setting.limits("MemoryBandwidth"), setting.limits("Fp32Peak")
    row = [
        reads["instruction_set"],
        reads["bytes_per_second"] / 1e9,
        peak["flops_per_second"] / 1e9,
    ]
    print_table("Machine", ["Memory reads, GB/s", "FP32 peak, GFLOP/s"], [row])


@contextlib.contextmanager
def _each_kv_type(setting: Setting) -> Iterator[dict[str, Server]]:
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(setting.kvkeep(CONTEXT_TOKENS, "--kv-cache-dtype", name))
            for name in ("f16", "fp8", "int8", "int4")
        }


def kv_prefill(setting: Setting) -> None:
    """Whole prefills with each KV type. A ratio is the median of those within each round."""
    with _each_kv_type(setting) as servers:
        for length in (512, 4096):
            rates: dict[str, list[float]] = {name: [] for name in servers}
            for turn in range(setting.rounds):
                for name in reversed(servers) if turn % 2 else servers:
                    reply = servers[name].complete(prompt(f"{length} {turn}", length), 1)
                    rates[name].append(length / reply.ttft)
            rows = [
                [name, median(own), median(map(operator.truediv, own, rates["f16"]))]
                for name, own in rates.items()
            ]
            print_table(f"Prefill of {length:,}", ["Tokens a second", "Over f16"], rows)


def kv_types(setting: Setting) -> None:
    """Decode after 8,000 tokens with each KV type. The servers take turns, best of eight."""
    with _each_kv_type(setting) as servers:
        runs: dict[str, list[list[float]]] = {name: [] for name in servers}
        for _ in range(8):
            for name, server in servers.items():
                runs[name].append(speeds(server, "long", 8000))
    decode = {name: max(decode for _, decode in found) for name, found in runs.items()}
    rows = [[name, runs[name][0][0], rate, rate / decode["f16"]] for name, rate in decode.items()]
    print_table("Tokens a second", ["Prefill of 8,000", "Decode after 8,000", "Over f16"], rows)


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
