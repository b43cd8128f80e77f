"""Speculative decoding, on and off: where drafts should pay, and where they must cost nothing."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Iterator
from statistics import median

from servers import Server, concurrently
from setting import CONTEXT_TOKENS, Setting, print_table, pull

LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q8_0"
LARGE_KV_BYTES_PER_TOKEN = 196_608
FILE = '''\
import csv
import sys


class Stock:
    """Counts what a shop has."""

    def __init__(self):
        self.items = {}

    def add(self, name, qty):
        if qty <= 0:
            raise ValueError("bad amount")
        self.items[name] = self.count(name) + qty

    def remove(self, name, qty):
        if qty > self.count(name):
            raise KeyError(name)
        self.items[name] -= qty

    def count(self, name):
        return self.items.get(name, 0)

    def low(self, limit=5):
        names = []
        for name, qty in self.items.items():
            if qty < limit:
                names.append(name)
        return sorted(names)


def load(path):
    stock = Stock()
    with open(path) as file:
        for row in csv.reader(file):
            stock.add(row[0], int(row[1]))
    return stock


def save(stock, path):
    with open(path, "w") as file:
        writer = csv.writer(file)
        for row in stock.items.items():
            writer.writerow(row)


def main():
    if len(sys.argv) != 2:
        print("usage: stock FILE")
        return 2
    stock = load(sys.argv[1])
    for name in stock.low():
        print("order more", name)
        stock.add(name, 10)
    save(stock, sys.argv[1])
    return 0


if __name__ == "__main__":
    sys.exit(main())
'''
REWRITE = (
    f"```python\n{FILE}```\n\nRename the variable `qty` to `quantity` everywhere in this file. "
    "Reply with the whole file and nothing else."
)
# With no drafts every token takes a step, so the start of the file gives the rate of all of it.
UNDRAFTED_TOKENS = 48
TOPICS = ["bees", "tides", "glass", "jazz", "bread", "maps", "sleep", "trains"]
USERS = 32


@dataclasses.dataclass
class Stream:
    text: str
    token_times: list[float]


# From a server, whether it drafts, and the round.
type Load = Callable[[Server, bool, int], list[Stream]]


def _chat(server: Server, question: str, **options: object) -> Stream:
    body = {"messages": [{"role": "user", "content": question}], "stream": True} | options
    stream = Stream("", [])
    with server.request("/v1/chat/completions", body) as response:
        for line in response:
            if line.startswith(b"data: {"):
                choice = json.loads(line[6:])["choices"][0]
                stream.text += choice["delta"].get("content") or ""
                if not choice["finish_reason"]:
                    stream.token_times.append(time.perf_counter())
    return stream


def _rewrite(server: Server, drafting: bool, _: int) -> list[Stream]:
    stream = _chat(server, REWRITE, temperature=0, max_tokens=600 if drafting else UNDRAFTED_TOKENS)
    if drafting and not ("quantity" in stream.text and FILE.splitlines()[-1] in stream.text):
        raise RuntimeError(f"the model did not rewrite the file:\n{stream.text}")
    return [stream]


def _essay(server: Server, seed: int, tokens: int) -> Stream:
    question = f"Write an essay about {TOPICS[seed % len(TOPICS)]}."
    return _chat(server, question, temperature=0.8, seed=seed, max_tokens=tokens, ignore_eos=True)


def _prose(server: Server, _: bool, turn: int) -> list[Stream]:
    return [_essay(server, turn, 256)]


def _crowd(server: Server, _: bool, turn: int) -> list[Stream]:
    seeds = range(turn * USERS, (turn + 1) * USERS)
    return concurrently(lambda seed: _essay(server, seed, 64), seeds, USERS)


def _rate(streams: list[Stream]) -> float:
    """Of all streams together, from the first token of any to the last."""
    times = [moment for stream in streams for moment in stream.token_times]
    return (len(times) - 1) / (max(times) - min(times))


@contextlib.contextmanager
def _both_servers(setting: Setting, pool_tokens: int) -> Iterator[dict[bool, Server]]:
    with setting.kvkeep(pool_tokens) as off, setting.kvkeep(pool_tokens, drafts=True) as on:
        yield {False: off, True: on}


def _compare(setting: Setting, servers: dict[bool, Server], load: Load) -> list[object]:
    before = servers[True].metrics()
    rates: dict[bool, list[float]] = {False: [], True: []}
    for turn in range(setting.rounds):
        streams = {}
        for drafting in (False, True) if turn % 2 == 0 else (True, False):
            time.sleep(0.1)  # Until the last server's threads have stopped spinning.
            streams[drafting] = load(servers[drafting], drafting, turn)
            rates[drafting].append(_rate(streams[drafting]))
        for off, on in zip(streams[False], streams[True], strict=True):
            if not on.text.startswith(off.text):
                raise RuntimeError("drafts changed a reply")
    after = servers[True].metrics()
    generated, drafted, accepted = (
        after(f"vllm:{name}_tokens_total") - before(f"vllm:{name}_tokens_total")
        for name in ("generation", "spec_decode_num_draft", "spec_decode_num_accepted")
    )
    each = [on / off for off, on in zip(rates[False], rates[True], strict=True)]
    speeds = [median(rates[False]), median(rates[True])]
    ratios = [median(each), f"{min(each):.2f} to {max(each):.2f}"]
    return [*speeds, *ratios, drafted / generated, accepted / generated]


def drafts(setting: Setting) -> None:
    """Speculative decoding, off and on in turns. It also downloads SmolLM2-1.7B."""
    large = dataclasses.replace(
        setting, model=pull(LARGE_MODEL), kv_bytes_per_token=LARGE_KV_BYTES_PER_TOKEN
    )
    with _both_servers(large, 2048) as servers:
        rows = [["Rewriting a file, on SmolLM2-1.7B", *_compare(setting, servers, _rewrite)]]
    with _both_servers(setting, CONTEXT_TOKENS) as servers:
        rows.append(["Fresh prose", *_compare(setting, servers, _prose)])
        rows.append([f"{USERS} users", *_compare(setting, servers, _crowd)])
    columns = ["No drafts", "Drafts", "Ratio", "In single rounds"]
    print_table("Tokens a second", [*columns, "Drafted, a token", "Accepted, a token"], rows)
