"""Speed, sharing and load, of kvkeep and of its peers in the same run."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from statistics import median

import readme_chart
from models import SHAPES, generate
from servers import Server, concurrently, percentile, poisson_waits, prompt
from setting import CONTEXT_TOKENS, Setting, print_table

DECODE_TOKENS = 64
LOAD_RATES = (1, 2, 4, 8)
LOAD_SECONDS = 30


def each_server(
    setting: Setting, pool_tokens: int
) -> Iterator[tuple[str, AbstractContextManager[Server]]]:
    yield "kvkeep", setting.kvkeep(pool_tokens)
    for label in setting.peers:
        yield label, setting.peer(label)


def speeds(server: Server, seed: str, length: int) -> list[float]:
    """Of prefill and of decode, in tokens a second."""
    time.sleep(0.3)  # Until the last server's threads have stopped spinning.
    reply = server.complete(prompt(seed, length), DECODE_TOKENS + 1)
    return [length / reply.ttft, DECODE_TOKENS / (reply.seconds - reply.ttft)]


def speed(setting: Setting, title: str = "Tokens a second") -> None:
    """One user, cold prompts. The servers take turns, and each figure is a median of the rounds."""
    with contextlib.ExitStack() as stack:
        servers = {
            label: stack.enter_context(s) for label, s in each_server(setting, CONTEXT_TOKENS)
        }
        rounds: dict[str, list[list[float]]] = {label: [] for label in servers}
        for turn in range(setting.rounds):
            short = {label: speeds(s, f"short {turn}", 512) for label, s in servers.items()}
            for label, server in servers.items():
                rounds[label].append(short[label] + speeds(server, f"long {turn}", 4096))
    figures = {label: list(zip(*found, strict=True)) for label, found in rounds.items()}
    rows: list[list[object]] = [[label, *map(median, found)] for label, found in figures.items()]
    if setting.peers:
        ratios: list[object] = ["kvkeep over the faster peer"]
        ranges: list[object] = ["The same, in single rounds"]
        for index, ours in enumerate(figures["kvkeep"]):
            theirs = max((figures[label][index] for label in setting.peers), key=median)
            each = [a / b for a, b in zip(ours, theirs, strict=True)]
            ratios.append(median(ours) / median(theirs))
            ranges.append(f"{min(each):.2f} to {max(each):.2f}")
        rows += [ratios, ranges]
    columns = ["Prefill of 512", "Decode after 512", "Prefill of 4,096", "Decode after 4,096"]
    print_table(title, columns, rows)


def shapes(setting: Setting) -> None:
    """`speed` on generated Q4_K_M weights, in the shapes of larger models."""
    for name, shape in SHAPES.items():
        model = setting.scratch / f"{name}.gguf"
        generate(shape, setting.model, model)
        larger = dataclasses.replace(
            setting, model=model, kv_bytes_per_token=shape.kv_bytes_per_token
        )
        speed(larger, f"{name}, tokens a second")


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


def _p95_at(server: Server, rate: int) -> float:
    system = prompt("system", 2048)
    prompts = [system + prompt(f"user {rate} {user}", 64) for user in range(rate * LOAD_SECONDS)]
    return percentile(poisson_waits(server, rate, prompts, 32), 0.95)


def load(setting: Setting) -> None:
    """Poisson arrivals at rising rates, of 64 new tokens after a warm 2,048-token system prompt."""
    waits = {}
    for label, starting in each_server(setting, 2 * CONTEXT_TOKENS):
        with starting as server:
            concurrently(lambda _: server.complete(prompt("system", 2049), 32), range(4), 4)
            waits[label] = {rate: _p95_at(server, rate) for rate in LOAD_RATES}
    columns = [f"{rate} a second" for rate in LOAD_RATES]
    print_table("p95 TTFT, s", columns, [[label, *waits[label].values()] for label in waits])
    if setting.chart:
        title = "Time to first token, after a shared 2,048-token system prompt"
        setting.chart.write_text(readme_chart.export(title, waits, setting.scratch))
