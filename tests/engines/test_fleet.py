"""deploy/run_fleet.py with the real vllm-router, and a small form of `./dev bench fleet`."""

import os
import signal
import socket
import stat
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from agent_logs import TOOL_TEMPLATE, chat, tool
from harness import (
    CHAT,
    COMPLETIONS,
    GREEDY,
    LLAMA,
    PATIENCE_S,
    PROGRAM,
    cached,
    user,
    wait_for,
)
from real_router import post, wait_until_heard

from fleet import KV_BYTES_PER_TOKEN, ROUND_ROBIN, TURNS, Trial, free_ports, hit_rate
from run_fleet import DEPLOY, HOST, accepts, is_healthy


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    return Trial(tmp_path_factory.mktemp("trial"), chats=12, clients=1, program=PROGRAM)


@pytest.fixture(scope="module")
def one_server(trial):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVKEEP_HOME", str(trial.scratch / "home"))
        patch.delenv("XDG_STATE_HOME", raising=False)
        return trial.one_server()


def test_routing_by_events_hits_like_one_server_and_round_robin_does_not(trial, one_server):
    assert one_server.tokens() * KV_BYTES_PER_TOKEN == pytest.approx(3 * trial.pool_bytes, rel=0.01)
    best = hit_rate(one_server.all_turns())
    # Chance would place so few chats unevenly. So they begin behind the router's back, and it can
    # learn where they are only from events.
    with trial.fleet(False, "--router-temperature=0") as (fleet, chats):
        ports = fleet.options.ports
        for first, port in enumerate(ports[1:4]):
            replica = replace(chats.server, port=port)
            for number in range(first, trial.chats, 3):
                chats.ask(number, replica)
            wait_until_heard(partial(replica.post, COMPLETIONS), ports[0], fleet.key, ports[-1])
        chats.play(TURNS - 1)
    assert chats.texts() == one_server.texts()
    assert hit_rate(chats.all_turns()) > best - 0.05
    assert hit_rate(trial.routed(False, ROUND_ROBIN).all_turns()) < best - 0.25


def test_only_a_killed_replicas_streams_fail_and_its_chats_go_on_from_valkey(trial, one_server):
    faults = trial.faults()
    assert set(faults.failures) == {faults.killed}
    assert faults.drained.is_whole
    assert faults.chats.texts() == one_server.texts()
    assert faults.moved_remote_tokens > 0.6 * sum(turn.prompt_tokens for turn in faults.moved)


def command(folder, port, *flags, model=LLAMA):
    words = [sys.executable, DEPLOY / "run_fleet.py", model, "--kvkeep", PROGRAM, "--replicas", 2]
    return list(map(str, [*words, "--folder", folder, "--port", port, *flags]))


def failure_of(words):
    done = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode != 0
    assert "Traceback" not in done.stderr
    return done.stderr


def test_the_script_serves_those_with_its_key_restarts_a_replica_and_stops(tmp_path):
    folder, port = tmp_path / "fleet", free_ports(5)
    flags = "--kv-cache-memory", "4MiB", "--cache-timeout", "1m", *TOOL_TEMPLATE
    words = command(folder, port, "--", *flags)
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as script:
        try:
            assert f"Serving at http://{HOST}:{port}\n" in iter(script.stderr.readline, "")
            key = (folder / "api.key").read_text()

            # The router rewrites a chat's body, and passes the other APIs on without their key.
            asked = chat("Be brief.", "A private question", tools=[tool(1)], max_tokens=1, **GREEDY)
            for path, body in [
                (CHAT, asked),
                ("/v1/messages", {"messages": user("Hi"), "max_tokens": 1}),
                ("/v1/responses", {"input": "Hi", "max_output_tokens": 1}),
            ]:
                assert [post(port, each, path, body)[0] for each in ("wrong", key)] == [401, 200]
            remove = f"/remove_worker?url=http://{HOST}:{port + 1}"
            assert post(port, "wrong", remove, None)[0] == 401

            pids = {file.stem: int(file.read_text()) for file in folder.glob("*.pid")}
            assert set(pids) == {"valkey", "replica-1", "replica-2", "router"}
            shown = [Path(f"/proc/{pid}/cmdline").read_text() for pid in pids.values()]
            shown += [log.read_text() for log in folder.glob("*.log")]
            for name in ("api.key", "cache.key", "valkey.conf"):
                assert stat.S_IMODE((folder / name).stat().st_mode) == 0o600
                assert (folder / name).read_text().split()[-1] not in "".join(shown)
            assert "private question" not in "".join(shown)
            assert "A fleet runs in" in failure_of(words)
            assert f"Port {port} cannot be used" in failure_of(command(tmp_path / "other", port))

            for replica in (1, 2):
                os.kill(pids[f"replica-{replica}"], signal.SIGINT)
                assert f"replica-{replica} exited with 0" in script.stderr.readline()
                wait_for(lambda replica=replica: is_healthy(port + replica))
            _, reply = wait_for(lambda: (found := post(port, key, CHAT, asked))[0] == 200 and found)
            assert cached(reply) > 0  # Only Valkey has it now.
        finally:
            script.terminate()
        assert script.wait(PATIENCE_S) == 0
    assert not any(map(accepts, range(port, port + 5)))
    assert list(folder.glob("*.pid")) == []


def test_a_script_that_cannot_start_says_why_and_leaves_nothing_running(tmp_path):
    port = free_ports(5)
    error = failure_of(command(tmp_path, port, model=tmp_path / "missing.gguf"))
    assert "replica-1 did not start" in error
    assert "missing.gguf" in error
    assert not any(map(accepts, range(port, port + 5)))
    assert "--api-key cannot be" in failure_of(command(tmp_path, port, "--", "--api-key=a"))


def test_a_router_that_still_waits_for_its_replicas_can_be_stopped():
    with socket.create_server((HOST, 0)) as silent:
        silent.settimeout(PATIENCE_S)
        words = [sys.executable, DEPLOY / "helm/files/router.py", "--host", HOST]
        words += ["--port", str(port := free_ports(2)), "--prometheus-port", str(port + 1)]
        words += ["--worker-urls", f"http://{HOST}:{silent.getsockname()[1]}"]
        with subprocess.Popen(words) as router:
            try:
                silent.accept()[0].close()
                router.send_signal(signal.SIGINT)
                assert router.wait(PATIENCE_S) == -signal.SIGINT
            finally:
                router.kill()
