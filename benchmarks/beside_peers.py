"""Speed, sharing and load, of kvkeep and of its peers in the same run."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from statistics import median

import readme_chart
from servers import Server, concurrently, percentile, poisson_waits, prompt
from setting import CONTEXT_TOKENS, Rows, Setting, print_table

DECODE_TOKENS = 64
CROWDS = (1, 8, 32)
LOAD_RATES = (1, 2, 3, 4)
LOAD_SECONDS = 30
# A server that lets requests wait this long is past its capacity, and gets no higher rate.
OVERLOADED_SECONDS = 10
# A peer with less than this share of another's rate is not the faster one, whatever the noise.
CONTENDING_SHARE = 0.7

type Rounds = Mapping[str, Sequence[float]]  # One figure in each round, by server.


def each_server(
    setting: Setting, pool_tokens: int
) -> Iterator[tuple[str, AbstractContextManager[Server]]]:
    yield "kvkeep", setting.kvkeep(pool_tokens)
    for label in setting.peers:
        yield label, setting.peer(label)


@contextlib.contextmanager
def _all_servers(setting: Setting) -> Iterator[dict[str, Server]]:
    with contextlib.ExitStack() as stack:
        yield {label: stack.enter_context(s) for label, s in each_server(setting, CONTEXT_TOKENS)}


def _ratios(title: str, ours: Sequence[Sequence[float]], bases: Sequence[Sequence[float]]) -> Rows:
    """Of the medians, and the range of single rounds. Both arguments are [column][round]."""
    medians: list[object] = [title]
    ranges: list[object] = ["The same, in single rounds"]
    for own, base in zip(ours, bases, strict=True):
        each = [a / b for a, b in zip(own, base, strict=True)]
        medians.append(median(own) / median(base))
        ranges.append(f"{min(each):.2f} to {max(each):.2f}")
    return [medians, ranges]


def _comparison(setting: Setting, columns: Sequence[Rounds]) -> Rows:
    """Each server's medians, and kvkeep's ratio to the peer that is faster in each column."""
    rows: Rows = [[label, *(median(each[label]) for each in columns)] for label in columns[0]]
    if setting.peers:
        faster = [max((each[label] for label in setting.peers), key=median) for each in columns]
        rows += _ratios("kvkeep over the faster peer", [each["kvkeep"] for each in columns], faster)
    return rows


def speeds(server: Server, seed: str, length: int) -> list[float]:
    """Of prefill and of decode, in tokens a second."""
    time.sleep(0.3)  # Until the last server's threads have stopped spinning.
    reply = server.complete(prompt(seed, length), DECODE_TOKENS + 1)
    return [length / reply.ttft, DECODE_TOKENS / (reply.seconds - reply.ttft)]


def _speed_rounds(
    setting: Setting, servers: Mapping[str, Server], length: int
) -> tuple[Rounds, Rounds, list[float]]:
    """Prefill, decode, and the rate at which memory would allow a step to read its bytes.

    A peer that is far behind another in the first prefill keeps that prompt, and only decodes.
    """
    prefill: dict[str, list[float]] = {label: [] for label in servers}
    decode: dict[str, list[float]] = {label: [] for label in servers}
    allowed = []
    step_bytes = setting.model.stat().st_size + length * setting.kv_bytes_per_token
    behind: set[str] = set()
    for turn in range(setting.rounds):
        for label, server in servers.items():
            rates = speeds(server, f"{length} {0 if label in behind else turn}", length)
            decode[label].append(rates[1])
            if label not in behind:
                prefill[label].append(rates[0])
            if label == "kvkeep":
                allowed.append(setting.limits("MemoryBandwidth")["bytes_per_second"] / step_bytes)
        least = CONTENDING_SHARE * max((prefill[label][0] for label in setting.peers), default=0)
        behind = {label for label in setting.peers if prefill[label][0] < least}
    return prefill, decode, allowed


def speed(setting: Setting) -> None:
    """One user, cold prompts. The servers take turns, and each figure is a median of the rounds."""
    with _all_servers(setting) as servers:
        *short, short_limit = _speed_rounds(setting, servers, 512)
        *long, long_limit = _speed_rounds(setting, servers, 4096)
    columns = ["Prefill of 512", "Decode after 512", "Prefill of 4,096", "Decode after 4,096"]
    print_table("Tokens a second", columns, _comparison(setting, [*short, *long]))
    decode = [short[1]["kvkeep"], long[1]["kvkeep"]]
    rows = _ratios("kvkeep's share", decode, [short_limit, long_limit])
    print_table("Memory bandwidth", columns[1::2], rows)


@contextlib.contextmanager
def _busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as loop:
        try:
            os.sched_setaffinity(loop.pid, {max(os.sched_getaffinity(0))})
            yield
        finally:
            loop.kill()


def busy(setting: Setting) -> None:
    """Decode after 512 tokens, while another process keeps one core busy."""
    fewer = f"kvkeep with {setting.threads - 1} of the threads, and no busy core"
    with (
        _all_servers(setting) as servers,
        dataclasses.replace(setting, threads=setting.threads - 1).kvkeep(CONTEXT_TOKENS) as alone,
    ):
        rounds: dict[str, list[float]] = {label: [] for label in [*servers, fewer]}
        for server in [*servers.values(), alone]:
            server.complete(prompt("busy", 512), 1)
        for _ in range(setting.rounds):
            rounds[fewer].append(speeds(alone, "busy", 512)[1])
            with _busy_core():
                for label, server in servers.items():
                    rounds[label].append(speeds(server, "busy", 512)[1])
    rows = _comparison(setting, [rounds])
    rows += _ratios("kvkeep over itself with one thread fewer", [rounds["kvkeep"]], [rounds[fewer]])
    print_table("Tokens a second", ["Decode beside a busy core"], rows)


def _total_rate(server: Server, seed: str, crowd: int) -> float:
    """Of all users together, from the first token of any to the last."""

    def ask(user: int) -> tuple[float, float]:
        sent = time.perf_counter()
        reply = server.complete(prompt(f"{seed} {crowd} {user}", 16), DECODE_TOKENS + 1)
        return sent + reply.ttft, sent + reply.seconds

    time.sleep(0.3)  # Until the last server's threads have stopped spinning.
    firsts, lasts = zip(*concurrently(ask, range(crowd), crowd), strict=True)
    return float(crowd * DECODE_TOKENS / (max(lasts) - min(firsts)))


def users(setting: Setting) -> None:
    """Tokens a second in all, for 1, 8 and 32 users who each send 16 and get 64."""
    with _all_servers(setting) as servers:
        columns: list[dict[str, list[float]]] = [{label: [] for label in servers} for _ in CROWDS]
        for turn in range(setting.rounds):
            for crowd, rounds in zip(CROWDS, columns, strict=True):
                for label, server in servers.items():
                    rounds[label].append(_total_rate(server, str(turn), crowd))
    names = [f"{crowd} at once" for crowd in CROWDS]
    print_table("Tokens a second in all", names, _comparison(setting, columns))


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
    waits: dict[str, dict[int, float]] = {}
    for label, starting in each_server(setting, 2 * CONTEXT_TOKENS):
        with starting as server:
            server.complete(prompt("system", 2049), 1)
            # So that a server with slots has the prompt in each.
            concurrently(lambda _: server.complete(prompt("system", 2049), 32), range(4), 4)
            waits[label] = {}
            for rate in LOAD_RATES:
                waits[label][rate] = _p95_at(server, rate)
                if waits[label][rate] > OVERLOADED_SECONDS:
                    break
    columns = [f"{rate} a second" for rate in LOAD_RATES]
    rows = [[label, *(waits[label].get(rate, "") for rate in LOAD_RATES)] for label in waits]
    print_table("p95 TTFT, s", columns, rows)
    if setting.chart:
        title = "Time to first token, after a shared 2,048-token system prompt"
        setting.chart.write_text(readme_chart.export(title, waits, setting.scratch))
