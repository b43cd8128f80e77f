"""Replicas that share a real Valkey, and a Valkey that misbehaves."""

import itertools
import json
import threading

import pytest
from harness import PATIENCE_S, cached, pool, tier, tokens, wait_for
from valkey import Cluster, Mode, Proxy, Valkey

PROMPT = tokens(1, 1001)
PATIENT = "--cache-timeout", "1m"


@pytest.fixture
def valkey():
    with Valkey(password="p@ss word") as server:
        yield server


@pytest.fixture
def replica(serve, key_file, tmp_path):
    """Starts servers that have the key and nothing else in common."""
    homes = (tmp_path / f"home{i}" for i in itertools.count())

    def start(store, *flags, home=None):
        remote = "--remote-cache", store.url, "--cache-key-file", key_file
        return serve(*remote, *flags, home=home or next(homes))

    return start


def hit_from_remote(server):
    server.post("/reset_prefix_cache")
    return cached(server.complete(PROMPT, 1)) == 992


def test_a_second_server_hits_on_its_first_request(replica, valkey, cold):
    first = replica(valkey, *PATIENT)
    assert first.ask_like(cold, PROMPT) == 0
    first.wait_until_written()
    second = replica(valkey, *PATIENT)
    assert second.ask_like(cold, PROMPT) == 992
    assert second.wait_until_written()[tier("written_bytes_total", "remote")] == 0
    assert "p%40ss" not in second.log()


def test_a_server_with_another_key_shares_nothing(replica, valkey, key_file):
    first = replica(valkey, *PATIENT)
    first.complete(PROMPT, 1)
    first.wait_until_written()
    key_file.write_text("another key, and quite long enough to be one")
    assert cached(replica(valkey, *PATIENT).complete(PROMPT, 1)) == 0
    assert hit_from_remote(first)


def test_a_cluster_is_resharded_while_in_use(replica, cold):
    with Cluster(password="secret") as cluster:
        first, second = replica(cluster, *PATIENT), replica(cluster, *PATIENT)
        first.complete(PROMPT, 1)
        first.wait_until_written()
        assert all(node.block_keys() for node in cluster.nodes)
        assert second.ask_like(cold, PROMPT) == 992
        redirects = cluster.redirects()
        mover = threading.Thread(target=cluster.reshard)
        mover.start()
        while mover.is_alive():
            second.post("/reset_prefix_cache")
            second.ask_like(cold, PROMPT)
        wait_for(lambda: hit_from_remote(second))
        assert cluster.redirects() > redirects


@pytest.mark.parametrize("mode", [mode for mode in Mode if mode is not Mode.PASS])
def test_a_failing_store_is_a_counted_miss_until_it_heals(replica, valkey, cold, mode):
    with Proxy(valkey, delay_s=1.0) as proxy:
        server = replica(proxy)
        server.complete(PROMPT, 1)
        server.wait_until_written()
        wait_for(lambda: hit_from_remote(server))
        errors = server.metrics()[tier("errors_total", "remote")]
        proxy.mode = mode
        server.post("/reset_prefix_cache")
        assert server.ask_like(cold, PROMPT) == 0
        assert server.metrics()[tier("errors_total", "remote")] > errors
        proxy.mode = Mode.PASS
        wait_for(lambda: hit_from_remote(server))
        server.post("/reset_prefix_cache")
        server.ask_like(cold, PROMPT)


def test_a_store_that_is_down_at_first_or_restarts_empty_fills_up(replica, valkey):
    valkey.kill()
    server = replica(valkey)
    assert cached(server.complete(PROMPT, 1)) == 0
    wait_for(lambda: "remote cache has a fault" in server.log())
    for _ in range(2):
        valkey.restart()
        wait_for(lambda: hit_from_remote(server))
        assert len(valkey.block_keys()) > 0


def test_tampered_values_are_dropped(replica, valkey, cold):
    server = replica(valkey, *PATIENT)
    server.complete(PROMPT, 1)
    server.wait_until_written()
    for key in valkey.block_keys():
        valkey.call("SETRANGE", key, 1000, "tampered")
    server.post("/reset_prefix_cache")
    assert server.ask_like(cold, PROMPT) == 0
    assert server.metrics()[tier("errors_total", "remote")] >= 62
    wait_for(lambda: hit_from_remote(server))


def test_an_erasure_reaches_the_other_replica(replica, valkey, tmp_path):
    first = replica(valkey, *PATIENT)
    second = replica(valkey, *PATIENT, "--disk-cache", tmp_path / "d", "--disk-cache-size", "8MiB")
    second.complete(PROMPT, 1)
    second.wait_until_written()
    assert cached(first.complete(PROMPT, 1)) == 992
    assert first.erase() == (200, ["pool", "remote"], [])
    assert valkey.block_keys() == []
    assert cached(second.complete(PROMPT, 1)) == 0


def test_an_erasure_is_pending_while_the_store_is_away_and_outlives_a_restart(
    replica, valkey, tmp_path
):
    with Proxy(valkey) as proxy:
        server = replica(proxy, *PATIENT, home=tmp_path / "home")
        server.complete(PROMPT, 1)
        server.wait_until_written()
        proxy.mode = Mode.REFUSE
        assert server.erase() == (202, ["pool"], ["remote"])
        server.kill()
    assert valkey.block_keys()
    server = replica(valkey, *PATIENT, home=tmp_path / "home")
    wait_for(lambda: valkey.block_keys() == [])
    assert cached(server.complete(PROMPT, 1)) == 0


def test_remote_blocks_expire_with_the_ttl(replica, valkey):
    server = replica(valkey, *PATIENT, *pool(1024), "--cache-ttl", "1h")
    server.complete(PROMPT, 1)
    server.wait_until_written()
    assert 3000 < int(valkey.call("TTL", valkey.block_keys()[0])) <= 3600


def fill(server, prompt=PROMPT):
    server.complete(prompt, 1)
    server.wait_until_written()
    return server


def test_a_stop_with_an_erasure_pending_fails_and_says_why(replica, valkey):
    with Proxy(valkey) as proxy:
        server = fill(replica(proxy, *PATIENT))
        proxy.mode = Mode.STALL
        assert server.erase()[0] == 202
        assert server.metrics()[tier("pending_erasures", "remote")] > 0
        server.process.terminate()
        assert server.process.wait(PATIENCE_S) == 1
    assert "an erasure is not finished in the remote cache" in server.log()


def test_a_stop_finishes_a_pending_erasure_if_the_store_comes_back(replica, valkey):
    with Proxy(valkey) as proxy:
        server = fill(replica(proxy, *PATIENT))
        proxy.mode = Mode.REFUSE
        assert server.erase()[0] == 202
        server.process.terminate()
        proxy.mode = Mode.PASS
        assert server.process.wait(PATIENCE_S) == 0
    assert valkey.block_keys() == []
    assert cached(replica(valkey, *PATIENT).complete(PROMPT, 1)) == 0


def test_an_erasure_that_answers_200_outlives_a_snapshot(replica, valkey, two_tenants):
    server = replica(valkey, *PATIENT, *two_tenants)
    for name in "ab":
        fill(server.as_caller(name))
    valkey.call("SAVE")
    assert server.as_caller("a").erase()[0] == 200
    server.kill()
    valkey.restart()
    assert len(valkey.block_keys()) == 62
    server = replica(valkey, *PATIENT, *two_tenants)
    assert [cached(server.as_caller(name).complete(PROMPT, 1)) for name in "ab"] == [0, 992]


def test_an_erasure_that_cannot_be_made_durable_is_pending_and_says_why(replica, valkey):
    server = fill(replica(valkey, *PATIENT))
    valkey.call("SAVE")
    valkey.call("ACL", "SETUSER", "default", "-bgsave")
    assert server.erase() == (202, ["pool"], ["remote"])
    assert "no permissions to run the 'bgsave' command" in server.log()
    fill(server)
    assert hit_from_remote(server)


def test_a_reset_on_a_new_server_reaches_tenants_that_have_left(
    replica, valkey, two_tenants, key_file
):
    key = key_file.read_text()
    key_file.write_text("another deployment's key, which is long enough")
    stranger = fill(replica(valkey, *PATIENT))
    theirs = set(valkey.block_keys())
    key_file.write_text(key)
    first = replica(valkey, *PATIENT, *two_tenants)
    for name in "ab":
        fill(first.as_caller(name))
    first.stop()
    assert replica(valkey, *PATIENT).post("/reset_prefix_cache?reset_external=true")["success"]
    assert set(valkey.block_keys()) == theirs
    assert hit_from_remote(stranger)


def test_blocks_that_have_lost_their_secret_get_the_ttl_and_a_reset(replica, valkey, key_file):
    fill(replica(valkey, *PATIENT)).stop()
    valkey.call("DEL", valkey.call("KEYS", "kvkeep:*:secret:*"))
    ours = set(valkey.block_keys())
    key = key_file.read_text()
    key_file.write_text("another deployment's key, which is long enough")
    stranger = fill(replica(valkey, *PATIENT))
    theirs = set(valkey.block_keys()) - ours
    key_file.write_text(key)
    server = replica(valkey, *PATIENT, "--cache-ttl", "1h")
    wait_for(lambda: int(valkey.call("TTL", min(ours))) <= 3600)
    assert int(valkey.call("TTL", min(theirs))) > 3600
    assert server.post("/reset_prefix_cache?reset_external=true")["success"]
    assert set(valkey.block_keys()) == theirs
    assert len(valkey.call("KEYS", "kvkeep:*:owners:*").split()) == 1
    assert hit_from_remote(stranger)


def test_an_erasure_reaches_a_snapshot_that_lies_beside_an_append_only_file(replica, two_tenants):
    with Valkey("--appendonly", "yes") as valkey:
        server = replica(valkey, *PATIENT, *two_tenants)
        for name in "ab":
            fill(server.as_caller(name))
        server.stop()
        valkey.call("SAVE")
        valkey.restart()
        server = replica(valkey, *PATIENT, *two_tenants)
        assert server.as_caller("a").erase()[0] == 200
        server.kill()
        valkey.restart("--appendonly", "no")
        assert len(valkey.block_keys()) == 62


def test_an_erasure_reaches_another_replicas_response_cache(replica, valkey, two_tenants):
    flags = *PATIENT, *two_tenants, "--response-cache", "1MiB"
    first, second = replica(valkey, *flags), replica(valkey, *flags)
    for name in "ab":
        replies = [second.as_caller(name).complete(PROMPT, 1) for _ in range(2)]
        assert list(map(cached, replies)) == [0, len(PROMPT)]
    assert first.as_caller("a").erase()[0] == 200
    assert cached(second.as_caller("a").complete(PROMPT, 1)) == 0
    assert cached(second.as_caller("b").complete(PROMPT, 1)) == len(PROMPT)
    for name in "ab":
        first.as_caller(name).erase()
    second.wait_for_metrics(lambda found: found["kvkeep_response_cache_bytes"] == 0)


def test_a_ttl_that_is_set_later_reaches_the_blocks_of_every_tenant(
    replica, valkey, two_tenants, tmp_path
):
    disk = "--disk-cache", tmp_path / "disk", "--disk-cache-size", "8MiB"
    first = fill(replica(valkey, *PATIENT, *disk, *two_tenants).as_caller("a"), tokens(1, 33))
    first.stop()
    keys = valkey.block_keys()
    second = replica(valkey, *disk, "--cache-ttl", "1h")
    wait_for(lambda: all(0 < int(valkey.call("TTL", key)) <= 3600 for key in keys))
    assert second.metrics()[tier("bytes", "disk")] > 0
    second.stop()
    third = replica(valkey, *disk, "--cache-ttl", "1ms")
    wait_for(lambda: valkey.block_keys() == [])
    third.wait_for_metrics(lambda found: found[tier("bytes", "disk")] == 0)


def test_a_quota_holds_across_replicas_and_keeps_the_start_of_a_prompt(replica, valkey, tmp_path):
    tenants = tmp_path / "tenants.json"
    small = {"name": "small", "api_key": "small"}
    tenants.write_text(json.dumps({"tenants": [small]}))
    fill(replica(valkey, *PATIENT, "--tenants", tenants).as_caller("small"), tokens(9, 1001))
    assert len(valkey.block_keys()) == 62

    # Nine blocks with their headers.
    tenants.write_text(json.dumps({"tenants": [small | {"cache_quota": "80KiB"}]}))
    for seed in range(2):
        server = replica(valkey, *PATIENT, "--tenants", tenants).as_caller("small")
        wait_for(lambda: len(valkey.block_keys()) == 9)
        fill(server, tokens(seed, 1001))
        assert len(valkey.block_keys()) == 9
    assert "cache_quota" not in server.log()
    server = replica(valkey, *PATIENT, "--tenants", tenants).as_caller("small")
    assert cached(server.complete(tokens(1, 1001), 1)) == 9 * 16
