"""Three replicas behind the real vllm-router: hit rates by routing, and what faults cost.

The fleet is deploy/run_fleet.py's, and the model a tiny generated one: no figure is a time.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import random
import shutil
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from run_fleet import Fleet, FleetError, Options, Process, check_ports, running_fleet
from servers import GREEDY_STREAM, Server, concurrently, prompt, running, wait_until
from setting import BUILD, Rows, output_of, print_table

MODEL = BUILD / "models/llama.gguf"
KV_BYTES_PER_TOKEN = 512
REPLICAS = 3
ROUND_ROBIN = "--policy=round_robin"

# In tokens. With the template's own, a chat ends with 1,024 that no other has.
SYSTEM, OPENING, QUESTION, REPLY = 48, 552, 30, 16
TURNS = 8
CHAT_TOKENS = 1024
LONG_REPLY = 1000


def words(seed: str, count: int) -> str:
    """Each is a token."""
    return "".join(f" {letter}" for letter in random.Random(seed).choices(ascii_lowercase, k=count))


class Stream:
    """A reply whose first chunk has come. Each replica serves the model under a name of its own."""

    def __init__(self, server: Server, path: str, body: dict[str, Any]) -> None:
        self.connection = server.send(path, GREEDY_STREAM | body)
        self.response = self.connection.getresponse()
        if self.response.status != 200:
            raise ConnectionError(f"{path} gave {self.response.status}: {self.response.read()!r}")
        self.text, self.prompt_tokens, self.cached_tokens = "", 0, 0
        self.id, self.replica, self.is_whole = "", "unknown", False
        self._read(until_first=True)

    def _read(self, until_first: bool) -> None:
        with contextlib.suppress(http.client.HTTPException, OSError):
            for line in self.response:
                self.is_whole |= line == b"data: [DONE]\n" and self.prompt_tokens > 0
                if line.startswith(b"data: {") and line.endswith(b"\n"):
                    self._take(json.loads(line.removeprefix(b"data: ")))
                    if until_first:
                        return

    def _take(self, chunk: dict[str, Any]) -> None:
        self.id, self.replica = chunk.get("id", self.id), chunk.get("model", self.replica)
        for choice in chunk.get("choices", []):
            self.text += choice.get("delta", {}).get("content") or ""
        if usage := chunk.get("usage"):
            self.prompt_tokens = usage["prompt_tokens"]
            self.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]

    def finish(self) -> "Stream":
        with contextlib.closing(self.connection):
            self._read(until_first=False)
        return self


class Chats:
    """All are open at once. Each round gives every chat a turn, in a new order."""

    def __init__(self, server: Server, count: int, clients: int) -> None:
        self.server, self.clients = server, clients
        self.turns: list[list[Stream]] = [[] for _ in range(count)]
        self.failed: list[Stream] = []
        # Replies of these tokens are tokenised as they were generated, as a real model's are.
        letters = server.post("/tokenize", {"prompt": " ".join(["", *ascii_lowercase])})["tokens"]
        self.options = {"max_tokens": REPLY, "logit_bias": dict.fromkeys(map(str, letters), 100)}

    def ask(self, chat: int, server: Server | None = None) -> None:
        messages = [("system", words("system", SYSTEM)), ("user", words(f"{chat}", OPENING))]
        for number, turn in enumerate(self.turns[chat]):
            messages += [("assistant", turn.text), ("user", words(f"{chat}.{number}", QUESTION))]
        body = self.options | {"messages": [{"role": r, "content": text} for r, text in messages]}
        for _ in range(2):  # A user whose stream is cut asks again.
            stream = Stream(server or self.server, "/v1/chat/completions", body).finish()
            (self.turns[chat] if stream.is_whole else self.failed).append(stream)
            if stream.is_whole:
                return
        raise ConnectionError("a turn failed twice")

    def play(self, rounds: int = TURNS) -> "Chats":
        for _ in range(rounds):
            chats = range(len(self.turns))
            order = random.Random(len(self.turns[0])).sample(chats, len(chats))
            concurrently(self.ask, order, self.clients)
        return self

    def all_turns(self) -> list[Stream]:
        return [turn for turns in self.turns for turn in turns]

    def texts(self) -> list[str]:
        return [turn.text for turn in self.all_turns()]

    def tokens(self) -> int:
        return sum(turns[-1].prompt_tokens + REPLY - SYSTEM for turns in self.turns)


def hit_rate(turns: Sequence[Stream]) -> float:
    return sum(turn.cached_tokens for turn in turns) / sum(turn.prompt_tokens for turn in turns)


def free_ports(count: int) -> int:
    """The first of so many in a row, below those that the kernel hands out."""
    while True:
        first = random.SystemRandom().randrange(10_000, 30_000)
        with contextlib.suppress(FleetError):
            check_ports(range(first, first + count))
            return first


@dataclass
class Faults:
    chats: Chats
    killed: str
    restarted: str
    failures: Counter[str]  # Streams that were cut, by replica.
    drained: Stream  # The long one that ran when its replica was told to stop.
    moved: list[Stream]  # The next turn of each chat that was last on the killed replica.
    moved_remote_tokens: int
    turns_after_restart: int  # That the restarted replica served.


@dataclass
class Trial:
    scratch: Path
    chats: int
    clients: int
    program: Path = BUILD / "kvkeep"
    router_python: str = sys.executable

    @property
    def pool_bytes(self) -> int:
        return self.chats * CHAT_TOKENS // REPLICAS * KV_BYTES_PER_TOKEN

    @property
    def log_of_one_server(self) -> Path:
        return self.scratch / "one.jsonl"

    def one_server(self) -> Chats:
        self.log_of_one_server.unlink(missing_ok=True)
        command: list[object] = [self.program, "serve", MODEL, "--threads", 1]
        command += ["--kv-cache-memory", REPLICAS * self.pool_bytes]
        with running([*command, "--request-log", self.log_of_one_server], warm_up=False) as server:
            return Chats(server, self.chats, self.clients).play()

    @contextlib.contextmanager
    def fleet(self, has_valkey: bool, *router_flags: str) -> Iterator[tuple[Fleet, Chats]]:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        flags = ["--threads=1", f"--kv-cache-memory={self.pool_bytes}"]
        flags += [
            "--cache-timeout=1m",  # Or a busy machine would turn Valkey's hits into misses.
            "--served-model-name=replica-{replica}",
            f"--request-log={folder}/{{replica}}.jsonl",
        ]
        options = Options(
            str(MODEL),
            folder,
            REPLICAS,
            free_ports(REPLICAS + 3),
            Options.valkey_memory if has_valkey else None,
            kvkeep=str(self.program),
            router_python=self.router_python,
            serve_flags=flags,
            router_flags=router_flags,
        )
        with running_fleet(options) as fleet:
            assert fleet.router.child
            router = Server(fleet.router.child, options.port, fleet.router.log, fleet.key)
            yield fleet, Chats(router, self.chats, self.clients)

    def routed(self, has_valkey: bool, *router_flags: str) -> Chats:
        with self.fleet(has_valkey, *router_flags) as (_, chats):
            return chats.play()

    def faults(self) -> Faults:
        """A replica is killed during the fourth round, and another restarted during the sixth."""
        with self.fleet(has_valkey=True) as (fleet, chats), ThreadPoolExecutor(1) as background:
            chats.play(3)
            homes = Counter(turns[-1].replica for turns in chats.turns)
            killed, restarted, _ = sorted(fleet.replicas, key=lambda each: -homes[each.name])

            playing = background.submit(chats.play, 1)
            cut = signal_during_a_stream(chats.server, killed, signal.SIGKILL)
            playing.result()
            chats.play(1)

            playing = background.submit(chats.play, 1)
            drained = signal_during_a_stream(chats.server, restarted, signal.SIGTERM)
            if status := restarted.wait():
                raise RuntimeError(f"{restarted.name} exited with {status}")
            playing.result()
            playing = background.submit(chats.play, 1)
            restarted.start()
            restarted.wait_until_ready()
            playing.result()
            long_stream_on(chats.server, restarted).connection.close()  # The router has it back.
            chats.play(1)

        remote_tokens = {
            line["id"]: line["cached_tokens_by_tier"]["remote"]
            for number, replica in enumerate(fleet.replicas, 1)
            if replica is not killed
            for line in logged_requests(fleet.options.folder / f"{number}.jsonl")
        }
        moved = [
            turn
            for turns in chats.turns
            for before, turn in itertools.pairwise(turns[2:5])
            if before.replica == killed.name != turn.replica
        ]
        failed = [stream for stream in [cut, drained, *chats.failed] if not stream.is_whole]
        return Faults(
            chats,
            killed.name,
            restarted.name,
            Counter(stream.replica for stream in failed),
            drained,
            moved,
            sum(remote_tokens[turn.id] for turn in moved),
            sum(turns[-1].replica == restarted.name for turns in chats.turns),
        )

    def replayed(self, replicas: int) -> dict[tuple[str, bool], float]:
        """Hit rates on the last `one_server`'s log, by routing and whether a tier is shared."""
        flags: list[object] = ["--model", MODEL, "--replicas", replicas, "--json"]
        flags += ["--kv-cache-memory", self.pool_bytes * REPLICAS // replicas]
        flags += ["--speed", "256,100000,5000", "--speed", "1024,80000,4000"]
        report = json.loads(output_of(self.program, "replay", self.log_of_one_server, *flags))
        return {
            (result["routing"], result["shared_cache_bytes"] > 0): result["hit_rate"]
            for result in report["simulation"]["results"]
        }


def logged_requests(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def long_stream_on(router: Server, replica: Process, choices: int = 1) -> Stream:
    """Asks until the router picks that replica."""
    streams: list[Stream] = []

    def lands() -> bool:
        body: dict[str, Any] = {"prompt": prompt(f"{random.random()}", 8), "max_tokens": LONG_REPLY}
        body |= {"n": choices, "temperature": 1}  # Drafts would race through a greedy one.
        streams.append(Stream(router, "/v1/completions", body))
        if streams[-1].replica != replica.name:
            streams.pop().connection.close()
        return bool(streams)

    wait_until(lands)
    return streams[0]


def signal_during_a_stream(router: Server, replica: Process, number: signal.Signals) -> Stream:
    # One that is to be cut need never end.
    stream = long_stream_on(router, replica, 32 if number == signal.SIGKILL else 1)
    replica.send(number)
    return stream.finish()


def percent(share: float) -> str:
    return f"{100 * share:.1f}%"


def print_hit_rates(trial: Trial) -> Chats:
    one = trial.one_server()
    [alone], replayed = trial.replayed(1).values(), trial.replayed(REPLICAS)
    rows: Rows = [
        ["One server with all the memory", percent(hit_rate(one.all_turns())), "", percent(alone)]
    ]
    for label, routing, has_valkey, flags in [
        ("By KV events", "prefix_aware", False, []),
        ("By KV events, with Valkey", "prefix_aware", True, []),
        ("Round robin", "random", False, [ROUND_ROBIN]),
        ("Round robin, with Valkey", "random", True, [ROUND_ROBIN]),
        (
            "By KV events, at the router's own temperature of 0",
            "",
            False,
            ["--router-temperature=0"],
        ),
    ]:
        chats = trial.routed(has_valkey, *flags)
        if chats.failed or chats.texts() != one.texts():
            raise RuntimeError(f"{label}: the replies are not the one server's")
        turns = chats.all_turns()
        busiest = max(Counter(turn.replica for turn in turns).values()) / len(turns)
        simulated = percent(replayed[routing, has_valkey]) if routing else ""
        rows.append([label, percent(hit_rate(turns)), percent(busiest), simulated])
    pools = one.tokens() * KV_BYTES_PER_TOKEN / trial.pool_bytes
    title = f"{trial.chats} chats of {pools:.2f} pools in all, {trial.clients} at a time"
    print_table(title, ["Hit rate", "Turns on the busiest replica", "Hit rate in replay"], rows)
    return one


def print_faults(faults: Faults, one: Chats) -> None:
    failures, moved = faults.failures, faults.moved
    rows: Rows = [
        ["Turns answered", len(faults.chats.all_turns())],
        ["Their replies are the one server's", faults.chats.texts() == one.texts()],
        ["Streams cut on the killed replica", failures[faults.killed]],
        ["Streams cut anywhere else, or unknown", failures.total() - failures[faults.killed]],
        ["The long stream on the restarted replica was whole", faults.drained.is_whole],
        ["Chats that left the killed replica", len(moved)],
        ["Hit rate of their next turns", percent(hit_rate(moved))],
        [
            "Of those hits, from Valkey",
            percent(faults.moved_remote_tokens / sum(turn.cached_tokens for turn in moved)),
        ],
        ["Last turns on the restarted replica", faults.turns_after_restart],
        ["Hit rate of the whole run", percent(hit_rate(faults.chats.all_turns()))],
    ]
    print_table("One replica killed, and one restarted", ["Result"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench fleet", description=__doc__)
    parser.add_argument("--chats", type=int, default=48)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 6], help="a table for each")
    parser.add_argument(
        "--router-python",
        default=str(BUILD / "engines/env/bin/python"),
        help="one that has vllm-router (default: that of ./dev engines)",
    )
    flags = parser.parse_args()
    if flags.chats < 6 or min(flags.clients) < 1:
        parser.error("--chats must be at least 6, and --clients at least 1")
    if not shutil.which(flags.router_python):
        parser.error(
            f"there is no {flags.router_python}: run ./dev engines, or give --router-python"
        )
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["KVKEEP_HOME"] = os.environ["XDG_STATE_HOME"] = scratch
        for clients in flags.clients:
            trial = Trial(Path(scratch), flags.chats, clients, router_python=flags.router_python)
            one = print_hit_rates(trial)
        print_faults(trial.faults(), one)


if __name__ == "__main__":
    main()
