"""What the largest requests cost other tenants, and how cost grows with a request's size."""

import contextlib
import itertools
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from servers import Server, percentile, prompt
from setting import CONTEXT_TOKENS, MIB, TOOL_TEMPLATE, Setting, print_table

CHAT = "/v1/chat/completions"
CLIENTS = 4
SECONDS = 12

type Body = dict[str, Any]


def _words(count: int) -> str:
    return " ".join(f"w{i % 997}" for i in range(count))


def _chat(text: str = "Say something.", **fields: object) -> Body:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 32} | fields


def _turns(count: int) -> Body:
    roles = itertools.cycle(["user", "assistant"])
    return _chat(messages=[{"role": next(roles), "content": f"m{i}"} for i in range(count)])


def _held_to(schema: Body) -> Body:
    given = {"name": "s", "strict": True, "schema": schema}
    return _chat(response_format={"type": "json_schema", "json_schema": given})


def _patterns(count: int, start: str = ".{3}") -> Body:
    return _held_to({"anyOf": [{"pattern": f"^{start}#{i:03}$"} for i in range(count)]})


def _properties(count: int) -> Body:
    properties = {f"p{i}": {"type": "string", "maxLength": 1 + i % 50} for i in range(count)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def _stops(count: int, length: int) -> list[str]:
    return [f"{i:03}".rjust(length, " ") for i in range(count)]


def _tools(count: int, properties: int = 2) -> Body:
    functions = [{"name": f"f{i}", "parameters": _properties(properties)} for i in range(count)]
    return _chat(tools=[{"type": "function", "function": each} for each in functions])


@dataclass
class Load:
    label: str
    body: Body
    abandoned: bool = False


def _loads() -> list[Load]:
    return [
        Load("Ordinary chats of 200 tokens", _chat(_words(45))),
        Load("250 patterns that begin alike", _patterns(250)),
        Load("250 patterns that take any text", _patterns(250, ".*")),
        Load("A schema of 5,000 properties", _held_to(_properties(5000))),
        Load("JSON, `n` of 128", _chat(n=128, response_format={"type": "json_object"})),
        Load("64 stop strings of 1,024 bytes, `n` of 128", _chat(n=128, stop=_stops(64, 1024))),
        Load("Chats that fill the context", _chat(_words(2000))),
        Load("Chats of 16,384 messages", _turns(16384)),
        Load("The same, abandoned", _turns(16384), abandoned=True),
        Load("1,024 tools", _tools(1024, 20)),
        Load("40,000 control tokens as text", _chat("<|im_end|>" * 40_000)),
        Load("A million JSON values", _chat(metadata=[[0] * 1000] * 1000)),
    ]


def _send_again_and_again(server: Server, load: Load, client: int, done: threading.Event) -> None:
    head = json.dumps(load.body).encode().removesuffix(b"}")
    for round_ in itertools.count():
        body = head + f', "cache_salt": "{client} {round_}"}}'.encode()  # So that nothing hits.
        with contextlib.suppress(OSError), contextlib.closing(server.send(CHAT, body)) as sent:
            if not load.abandoned:
                sent.getresponse().read()
        if done.wait(0.1):
            return


def _gaps_beside(server: Server, load: Load) -> tuple[list[float], list[float]]:
    """One tenant's token gaps and TTFTs, while the other sends the load."""
    done = threading.Event()
    gaps: list[float] = []
    waits: list[float] = []
    with ThreadPoolExecutor(CLIENTS) as threads:
        try:
            for client in range(CLIENTS):
                threads.submit(_send_again_and_again, replace(server, key="b"), load, client, done)
            end = time.monotonic() + SECONDS
            while time.monotonic() < end:
                reply = server.complete(prompt(str(len(waits)), 32), 400)
                gaps += [b - a for a, b in itertools.pairwise(reply.token_times)]
                waits.append(reply.ttft)
        finally:
            done.set()
            server.process.kill()
    return gaps, waits


def neighbours(setting: Setting) -> None:
    """One tenant's token gaps, while four clients of another send the worst that limits allow."""
    tenants = setting.scratch / "tenants.json"
    tenants.write_text(json.dumps({"tenants": [{"name": n, "api_key": n} for n in "ab"]}))
    flags = "--tenants", tenants, "--chat-template", TOOL_TEMPLATE
    rows: list[list[Any]] = []
    for load in _loads():
        with setting.kvkeep(5 * CONTEXT_TOKENS, *flags, warm_up=False) as server:
            gaps, waits = _gaps_beside(replace(server, key="a"), load)
        p50, p99 = (1000 * percentile(gaps, share) for share in (0.5, 0.99))
        rows.append([load.label, p50, p99, p99 / (rows[0][2] if rows else p99), max(waits)])
    columns = ["p50 gap, ms", "p99 gap, ms", "To ordinary", "Longest TTFT, s"]
    print_table("The other tenant sends", columns, rows)


# The field, its usual size, the route, and a body with that much of it. Prompts go to /tokenize,
# since attention itself grows with the square of their length.
FIELDS: list[tuple[str, int, str, Callable[[int], Body]]] = [
    ("Messages", 1600, "/tokenize", _turns),
    ("Words in a message", 10_000, "/tokenize", lambda n: _chat(_words(n))),
    ("Parts of a message", 4000, "/tokenize", lambda n: _chat(messages=[_parts(n)])),
    ("Control tokens in a message", 4000, "/tokenize", lambda n: _chat("<|im_end|>" * n)),
    ("Control tokens in a prompt", 4000, "/tokenize", lambda n: {"prompt": "<|im_end|>" * n}),
    ("Letters in a row", 20_000, "/tokenize", lambda n: {"prompt": "ab" * (n // 2)}),
    ("Spaces in a row", 20_000, "/tokenize", lambda n: {"prompt": " " * n}),
    ("Tools", 100, "/tokenize", _tools),
    ("Properties of a tool", 1000, "/tokenize", lambda n: _tools(1, n)),
    ("Properties of a schema", 500, CHAT, lambda n: _held_to(_properties(n))),
    ("Patterns of a schema", 25, CHAT, _patterns),
    ("Values of an enum", 200, CHAT, lambda n: _held_to({"enum": [f"v{i}" for i in range(n)]})),
    ("Stop strings", 6, CHAT, lambda n: _chat(stop=_stops(n, 1024))),
    ("Biased tokens", 100, CHAT, lambda n: _chat(logit_bias=dict.fromkeys(range(n), 1))),
    ("Choices, with log-probabilities", 12, CHAT, lambda n: _scored(n=n, max_tokens=8)),
    ("Tokens, with log-probabilities", 30, CHAT, lambda n: _scored(max_tokens=n)),
    ("Keys of `metadata`", 30_000, CHAT, lambda n: _chat(metadata=dict.fromkeys(range(n), 0))),
]


def _parts(count: int) -> Body:
    return {"role": "user", "content": [{"type": "text", "text": f"p{i}"} for i in range(count)]}


def _scored(**fields: object) -> Body:
    return _chat(logprobs=True, top_logprobs=20, ignore_eos=True) | fields


def _cost(setting: Setting, path: str, body: Body) -> tuple[float, float]:
    """Milliseconds of CPU, and MiB that the peak of memory rises by: the least of three starts."""
    if "ignore_eos" not in body:
        body = body | {"max_tokens": 1}
    costs = []
    for _ in range(3):
        with setting.kvkeep(CONTEXT_TOKENS, "--chat-template", TOOL_TEMPLATE) as server:
            server.post(CHAT, _chat(max_tokens=1))
            server.reset_peak_memory()
            seconds, peak = server.cpu_seconds(), server.peak_memory_bytes()
            server.post(path, body)
            costs.append((server.cpu_seconds() - seconds, server.peak_memory_bytes() - peak))
    return 1000 * min(cost[0] for cost in costs), min(cost[1] for cost in costs) / MIB


def scaling(setting: Setting) -> None:
    """CPU time and memory of a request, at the usual size of each field and at ten times that."""
    rows = []
    for label, usual, path, make in FIELDS:
        (ms, mib), (ms10, mib10) = (_cost(setting, path, make(n)) for n in (usual, 10 * usual))
        # The allocator has about a MiB at hand, so less than that does not show.
        rows.append([f"{label}: {usual:,}", ms, ms10 / ms, mib, max(mib10, 1) / max(mib, 1.0)])
    print_table("Usual size", ["CPU, ms", "At ten times", "Memory, MiB", "At ten times"], rows)
