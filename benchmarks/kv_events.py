"""What KV events cost, with a subscriber attached."""

import contextlib
import json
import threading
from collections.abc import Iterator

import zmq

from pairs import COLUMNS, compare, take_turns
from servers import HOST, free_port, prompt
from setting import Setting, print_table
from tiering import disk_flags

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


def _new_prompts(turn: int) -> list[list[int]]:
    return [prompt(f"{turn} {client}", PROMPT_TOKENS) for client in range(CLIENTS)]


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
        pairs = PAIRS_A_ROUND * setting.rounds
        turns = take_turns([plain, publishing], _new_prompts, REPLY_TOKENS, pairs)
        if len(sizes) < pairs:
            raise RuntimeError("the subscriber got too few events for this to measure them")

    tokens = CLIENTS * (PROMPT_TOKENS + REPLY_TOKENS)
    labels = "Tokens a second", "Tokens a CPU second of the server"
    rows = [[label, *compare(turns, figure)] for figure, label in enumerate(labels)]
    columns = ["Without events", "With", *COLUMNS]
    print_table(f"{CLIENTS} clients, pool, RAM and disk", columns, rows)
    print(f"The subscriber got {sum(sizes) / pairs / tokens:.1f} bytes a token.\n")
