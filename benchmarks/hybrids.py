"""Models with recurrent layers: what their checkpoints save, beside peers."""

import contextlib
import dataclasses
import random
import string
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from servers import Server, concurrently, prompt, wait_until
from setting import BUILD, MIB, Setting, print_table

# The counts do not depend on weights, so they are taken on a model of the tests.
TINY_MODEL = BUILD / "models/granitehybrid.gguf"
TINY_KV_BYTES_PER_TOKEN = 256
POOL_TOKENS = 16384
# In that model each capital is a token, so a reply of them has the same tokens when sent back.
REPLY = {
    "max_tokens": 100,
    "temperature": 0,
    "ignore_eos": True,
    "logit_bias": {ord(letter): 100 for letter in string.ascii_uppercase},
}

Body = dict[str, Any]


def _text(seed: str, tokens: int) -> str:
    return "".join(random.Random(seed).choices(string.ascii_uppercase, k=tokens))


SYSTEM = {"role": "system", "content": _text("system", 2000)}


def _question(number: int) -> Body:
    return {"role": "user", "content": _text(f"question {number}", 100)}


def _chat(server: Server, *messages: Body, **extra: object) -> Any:
    return server.post("/v1/chat/completions", REPLY | {"messages": messages} | extra)


def _complete(server: Server, text: str | list[int], **extra: object) -> None:
    server.post("/v1/completions", REPLY | {"prompt": text} | extra)


def _counted(server: Server, work: Callable[[], object]) -> int:
    """The prompt tokens that `work` makes kvkeep or llama-server compute, by its own counters."""

    def so_far() -> int:
        metric = server.metrics()
        # A choice's first token comes from its prompt's last, and every other takes a step.
        choices = metric("vllm:request_success_total", "length")
        decoded = metric("vllm:generation_tokens_total") - choices
        ours = metric("kvkeep_computed_tokens_total") - decoded
        return round(ours + metric("llamacpp:prompt_tokens_total"))

    before = so_far()
    work()
    return so_far() - before


def _turns(server: Server, dropped_tokens: int) -> int:
    """To a cache, a template that drops reasoning is a client that drops each reply's start."""
    messages = [SYSTEM]

    def turn(number: int) -> None:
        messages.append(_question(number))
        answer = _chat(server, *messages, temperature=1, seed=number)
        reply = answer["choices"][0]["message"]["content"]
        messages.append({"role": "assistant", "content": reply[dropped_tokens:]})

    turn(0)
    return sum(_counted(server, partial(turn, number)) for number in range(1, 5))


def _again(server: Server) -> int:
    _chat(server, SYSTEM, _question(0))
    return _counted(server, lambda: _chat(server, SYSTEM, _question(0)))


def _choices(server: Server) -> int:
    return _counted(server, lambda: _chat(server, SYSTEM, _question(0), n=4, temperature=1))


def _second_chat(server: Server) -> int:
    _chat(server, SYSTEM, _question(0))
    return _counted(server, lambda: _chat(server, SYSTEM, _question(1)))


def _bare(server: Server, earlier: int) -> int:
    def ask(number: int) -> None:
        _complete(server, SYSTEM["content"] + _text(f"question {number}", 100))

    for number in range(earlier):
        ask(number)
    return _counted(server, partial(ask, earlier))


def _crowd(server: Server) -> int:
    def ask(number: int) -> None:
        _chat(server, SYSTEM, _question(number))

    return _counted(server, lambda: concurrently(ask, range(16), 16))


def _edited(server: Server) -> int:
    tokens = prompt("long", 8000)
    _complete(server, tokens)
    tokens[7000] += 1
    return _counted(server, lambda: _complete(server, tokens))


def _retried(server: Server) -> int:
    """The client leaves when the server has had half the CPU time of a like prompt."""
    start = server.cpu_seconds()
    _complete(server, prompt("timed", 8000), max_tokens=1)
    halfway = server.cpu_seconds() + (server.cpu_seconds() - start) / 2
    body = REPLY | {"prompt": prompt("long", 8000), "stream": True}

    def cancel_and_retry() -> None:
        with contextlib.closing(server.send("/v1/completions", body)):
            wait_until(lambda: server.cpu_seconds() >= halfway)
        time.sleep(10)  # Until it has given up, or finished.
        _complete(server, prompt("long", 8000))

    return _counted(server, cancel_and_retry)


def _pushed_out(server: Server) -> int:
    _chat(server, SYSTEM, _question(0))
    for number in range(5):
        _complete(server, prompt(f"other {number}", POOL_TOKENS // 4), max_tokens=1)
    return _counted(server, lambda: _chat(server, SYSTEM, _question(0)))


def _outgrown(server: Server) -> str:
    def finishes(number: int) -> bool:
        with contextlib.suppress(ConnectionError):
            return bool(server.complete(prompt(f"grows {number}", 3500), 1000))
        return False

    return f"{sum(concurrently(finishes, range(4), 4))} finish"


CASES: dict[str, Callable[[Server], object]] = {
    "Turns 2 to 5 of a chat": partial(_turns, dropped_tokens=0),
    "The same, with old reasoning dropped": partial(_turns, dropped_tokens=60),
    "The same chat again": _again,
    "A cold chat with `n` of 4": _choices,
    "A second question after the system prompt": _second_chat,
    "The second, as bare completions": partial(_bare, earlier=1),
    "The third, as bare completions": partial(_bare, earlier=2),
    "16 users at once on a cold system prompt": _crowd,
    "8,000 tokens again, with token 7,000 changed": _edited,
    "8,000 tokens, cancelled halfway, and the retry": _retried,
    "The same chat again, after a pool of other prompts": _pushed_out,
    "Four requests outgrow the pool": _outgrown,
}


def _column(start: Callable[[], AbstractContextManager[Server]]) -> list[object]:
    cells: list[object] = []
    for case in CASES.values():
        with start() as server:
            try:
                cells.append(case(server))
            except ConnectionError:
                cells.append("fails")
    return cells


def hybrids(setting: Setting) -> None:
    """The prompt tokens that a server computes for a hybrid. Each row has a new server."""
    tiny = dataclasses.replace(
        setting, model=TINY_MODEL, kv_bytes_per_token=TINY_KV_BYTES_PER_TOKEN
    )
    starts = {"kvkeep": partial(tiny.kvkeep, POOL_TOKENS, "--ram-cache", 256 * MIB)}
    starts |= {label: partial(tiny.peer, label) for label in setting.peers}
    columns = {label: _column(start) for label, start in starts.items()}
    disk = "--disk-cache", setting.scratch / "hybrid", "--disk-cache-size", 256 * MIB
    starts["kvkeep"] = partial(starts["kvkeep"], *disk)
    for label, start in starts.items():
        for _ in range(2):
            with start() as server:
                count = _counted(server, partial(_chat, server, SYSTEM, _question(0)))
        columns[label].append(count)
    titles = [*CASES, "The same chat again, after a restart"]
    rows = list(zip(titles, *columns.values(), strict=True))
    print_table("Prompt tokens computed", list(columns), rows)
