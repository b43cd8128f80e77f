"""Every tier at once, with cancels, and a Valkey that is killed and restarted.

KVKEEP_SOAK_SECONDS sets the length. Only a long run can judge memory, so a short one skips that.
"""

import collections
import os
import random
import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import COMPLETIONS, GREEDY, HELD, Server, pool, tier, together, tokens
from valkey import Valkey

SECONDS = float(os.environ.get("KVKEEP_SOAK_SECONDS", 4))
CLIENTS = 6
DOCUMENTS = 60  # Of 400 tokens: more than the pool, RAM and disk hold together.
ROUNDS = 20  # In each, Valkey is up for a while, and then down.


def resident_mib(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1024


def ask(server, cold, generator):
    document = int(DOCUMENTS * generator.random() ** 2)
    prompt = tokens(document, 400) + tokens(generator.random(), generator.randrange(1, 200))
    if generator.random() < 0.8:
        server.ask_like(cold, prompt)
        return "answered"
    call = server.send(COMPLETIONS, GREEDY | {"prompt": prompt, "max_tokens": 300, "stream": True})
    time.sleep(generator.random() / 20)
    call.close()
    return "cancelled"


@pytest.fixture(scope="module")
def soak(cold, tmp_path_factory):
    folder = tmp_path_factory.mktemp("soak")
    (folder / "key").write_text("a key for tests, which is long enough to be one")
    flags = [*pool(2048), "--ram-cache", "2MiB", "--cache-key-file", folder / "key"]
    flags += ["--disk-cache", folder / "cache", "--disk-cache-size", "8MiB"]
    with (
        Valkey("--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru") as valkey,
        Server(*flags, "--remote-cache", valkey.url, home=folder / "home") as server,
    ):
        end = time.monotonic() + SECONDS
        outcomes = collections.Counter()
        resident = {"VmRSS": [], "RssAnon": []}  # Mapped files pad the first, and can hide a leak.

        def use(client):
            generator = random.Random(client)
            while time.monotonic() < end:
                outcomes[client, ask(server, cold, generator)] += 1
                time.sleep(generator.random() / 50)

        def disturb(_):
            rounds = min(ROUNDS, max(int(SECONDS / 4), 1))
            for _ in range(rounds):
                time.sleep(0.6 * SECONDS / rounds)
                valkey.kill()
                time.sleep(0.2 * SECONDS / rounds)
                valkey.restart()
                time.sleep(0.2 * SECONDS / rounds)
                for field, sizes in resident.items():
                    sizes.append(round(resident_mib(server, field), 1))

        together(lambda job: (disturb if job == CLIENTS else use)(job), range(CLIENTS + 1))
        metrics = server.wait_until_idle()
        hits = {name: metrics[tier("hits_total", name)] for name in ("ram", "disk", "remote")}
        cancelled = sum(count for (_, kind), count in outcomes.items() if kind == "cancelled")
        print(f"{outcomes.total()} requests, {cancelled} cancelled; hits {hits}; MiB {resident}")
        return SimpleNamespace(metrics=metrics, outcomes=outcomes, hits=hits, resident=resident)


def test_no_answer_is_wrong_and_no_request_fails(soak):
    assert soak.metrics[HELD] == 0
    assert all(soak.outcomes[client, "answered"] for client in range(CLIENTS))


@pytest.mark.skipif(
    SECONDS < 300, reason=f"cannot judge memory in {SECONDS:g} s: set KVKEEP_SOAK_SECONDS=300"
)
def test_memory_levels_off_with_every_tier_in_use(soak):
    assert all(soak.hits.values())
    for sizes in soak.resident.values():
        assert max(sizes[ROUNDS // 2 :]) < 1.05 * max(sizes[: ROUNDS // 2])
