"""--kv-events-config, as a router sees it."""

import json
import socket

import pytest
from harness import LLAMA, cached, pool, run, tokens
from kv_subscriber import Subscriber, events_flag


def test_a_router_follows_blocks_down_the_tiers_and_over_a_restart(serve, tmp_path):
    flags = *pool(256), "--ram-cache", "1MiB", "--disk-cache", tmp_path / "cache"
    flags += "--disk-cache-size", "4MiB", *events_flag(topic="kv@pod@test")
    first, second = tokens(1, 200), tokens(2, 250)
    server = serve(*flags)
    with Subscriber(server, "kv@pod@test") as router:
        assert router.endpoint.startswith("tcp://127.0.0.1:")
        server.complete(first, 1)
        router.wait_for(lambda: router.hit(first, "GPU") == 192)
        server.complete(second, 1)
        router.wait_for(lambda: router.hit(first, "GPU") == 0 and router.hit(second) == 240)
        assert router.hit(first, "CPU") == 192
        assert cached(server.complete(first, 1)) == 192
        router.wait_for(lambda: router.hit(first, "STORAGE") + router.hit(second, "STORAGE") == 432)
        assert (
            router.replay(3).items() >= {n: p for n, p in router.payloads.items() if n >= 3}.items()
        )
        assert min(router.replay(3)) == 3

        server.post("/reset_prefix_cache")
        router.wait_for_snapshot()
        assert [media for _, media in router.blocks.values()] == [{"STORAGE"}] * 27
        server.wait_for_metrics(lambda found: found["kvkeep_kv_events_snapshots_total"] == 2)
        assert server.metrics()["kvkeep_kv_events_blocks"] == 27
    server.stop()

    server = serve(*flags)
    with Subscriber(server, "kv@pod@test") as late:
        late.wait_for(lambda: late.blocks == router.blocks)
        assert cached(server.complete(second, 1)) == late.hit(second) == 240


def test_only_those_that_opt_in_are_published_and_an_erasure_empties_the_replay(serve, tmp_path):
    tenants = [{"name": "a", "api_key": "a", "kv_events": True}, {"name": "b", "api_key": "b"}]
    (tmp_path / "tenants.json").write_text(json.dumps({"tenants": tenants}))
    server = serve("--tenants", tmp_path / "tenants.json", "--api-key", "admin", *events_flag())
    a = server.as_caller("a")
    with Subscriber(server) as router:
        server.as_caller("admin").complete(tokens(1, 20), 1)
        server.as_caller("b").complete(tokens(2, 20), 1)
        a.complete(tokens(3, 20), 1, cache_salt="private")
        a.complete(tokens(4, 20), 1, cache_salt="kv-events:private")
        a.complete(tokens(5, 20), 1)
        router.wait_for(lambda: router.hit(tokens(5, 20)))
        assert len(router.blocks) == 2 and router.hit(tokens(4, 20))
        replayed = b"".join(router.replay(0).values())
        assert b"token_ids" in replayed and b"private" not in replayed

        a.erase()
        assert b"token_ids" not in b"".join(router.replay(0).values())
        router.wait_for(lambda: not router.blocks)

        a.complete(tokens(6, 20), 1)
        router.wait_for(lambda: router.blocks)
        (tmp_path / "tenants.json").write_text(json.dumps({"tenants": tenants[1:]}))
        server.reload()
        router.wait_for(lambda: not router.blocks)  # With no request to wake the engine.


def test_a_gap_that_is_older_than_the_buffer_is_healed_by_a_snapshot(serve):
    server = serve(*events_flag(buffer_steps=2))
    with Subscriber(server) as router:
        for seed in range(3):
            server.complete(tokens(seed, 40), 1)
        router.wait_for(lambda: len(router.blocks) == 6)
        before = router.blocks.copy()
        assert list(router.replay(0)) == [3, 4]
        router.wait_for_snapshot()
        assert router.blocks == before


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"endpoints": "tcp://*:0"}, "endpoints"),
        ({"publisher": "kafka"}, "publisher"),
        ({"endpoint": "inproc://events"}, "tcp://HOST:PORT or ipc://PATH"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(config, cause):
    result = run("serve", LLAMA, "--port", 0, *events_flag(**config))
    assert result.returncode != 0 and "--kv-events-config" in result.stderr
    assert cause in result.stderr


def test_a_port_that_is_taken_stops_the_start():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("serve", LLAMA, "--port", 0, *events_flag(endpoint=f"tcp://*:{port}"))
    assert result.returncode != 0
    assert f"cannot listen on tcp://127.0.0.1:{port} for KV events" in result.stderr
