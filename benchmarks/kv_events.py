"""What KV events cost, with a subscriber attached."""

import contextlib
import json
import math
import statistics
import threading
import time
from collections.abc import Iterator

import zmq

from servers import HOST, Server, concurrently, free_port, prompt
from setting import Setting, print_table
from tiering import disk_flags, settle

CLIENTS = 8
PROMPT_TOKENS = 64
REPLY_TOKENS = 32
PAIRS_A_ROUND = 10
POOL_TOKENS = 1024  # It and RAM are full after two turns, so that blocks move at every step.


@contextlib.contextmanager
def _subscriber(port: int) -> Iterator[list[int]]:
    """Gives the sizes of the batches that have come."""
    sizes: list[int] = []
    context = zmq.Context()

    def listen() -> None:
        with context.socket(zmq.SUB) as socket, contextlib.suppress(zmq.ContextTerminated):
            socket.subscribe("")
            socket.connect(f"tcp://{HOST}:{port}")
            while True:
                sizes.append(len(socket.recv_multipart()[2]))

    thread = threading.Thread(target=listen)
    thread.start()
    try:
        yield sizes
    finally:
        context.term()
        thread.join()


def _turn(server: Server, number: int) -> tuple[float, float]:
    """The seconds of one burst of new prompts, and the server's CPU seconds for it."""
    prompts = [prompt(f"{number} {client}", PROMPT_TOKENS) for client in range(CLIENTS)]
    cpu_before, start = server.cpu_seconds(), time.perf_counter()
    concurrently(lambda tokens: server.complete(tokens, REPLY_TOKENS), prompts, CLIENTS)
    seconds = time.perf_counter() - start
    settle(server)
    return seconds, server.cpu_seconds() - cpu_before


def events(setting: Setting) -> None:
    """Throughput with --kv-events-config and a subscriber, beside a server without, in turns."""
    port = free_port()
    config = {"enable_kv_cache_events": True, "endpoint": f"tcp://*:{port}"}
    flag = "--kv-events-config", json.dumps(config | {"replay_endpoint": "tcp://*:0"})
    ram = "--ram-cache", POOL_TOKENS * setting.kv_bytes_per_token
    with (
        setting.kvkeep(POOL_TOKENS, *ram, *disk_flags(setting, "no-events")) as plain,
        setting.kvkeep(POOL_TOKENS, *ram, *disk_flags(setting, "events"), *flag) as publishing,
        _subscriber(port) as sizes,
    ):
        without, with_events = [], []
        for number in range(PAIRS_A_ROUND * setting.rounds):
            sides = [(plain, without), (publishing, with_events)]
            for server, turns in sides if number % 2 == 0 else reversed(sides):
                turns.append(_turn(server, number))
        if len(sizes) < len(with_events):
            raise RuntimeError("the subscriber got too few events for this to measure them")

    tokens = CLIENTS * (PROMPT_TOKENS + REPLY_TOKENS)
    rows: list[list[object]] = []
    for index, label in enumerate(["Tokens a second", "Tokens a CPU second of the server"]):
        off, on = ([tokens / turn[index] for turn in turns] for turns in (without, with_events))
        ratios = sorted(b / a for a, b in zip(off, on, strict=True))
        outside = max(0, math.floor(len(ratios) / 2 - math.sqrt(len(ratios))))
        interval = f"{ratios[outside]:.3f} to {ratios[-1 - outside]:.3f}"
        ratio = f"{statistics.median(ratios):.3f}"
        rows.append([label, statistics.median(off), statistics.median(on), ratio, interval])
    columns = ["Without events", "With", "Median ratio", "Its 95% interval"]
    print_table(f"{CLIENTS} clients, pool, RAM and disk", columns, rows)
    print(f"The subscriber got {sum(sizes) / len(with_events) / tokens:.1f} bytes a token.\n")
