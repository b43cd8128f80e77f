"""SIGHUP reads the tenants file again."""

import contextlib
import http.client
import json

import pytest
from gate_mock import Gate, gated
from harness import (
    BLOCK,
    COMPLETIONS,
    GREEDY,
    KV_BYTES_PER_TOKEN,
    RUNNING,
    WAITING,
    cached,
    tokens,
    wait_for,
)
from kv_subscriber import Subscriber, events_flag

ENDLESS = GREEDY | {"prompt": "Hi", "max_tokens": 10**6}


@pytest.fixture
def write_tenants(tmp_path):
    """Takes each tenant's fields, and returns the flags. A key is the name, unless it is given."""

    def write(**tenants):
        entries = [{"name": name, "api_key": name} | fields for name, fields in tenants.items()]
        (tmp_path / "tenants.json").write_text(json.dumps({"tenants": entries}))
        return "--tenants", tmp_path / "tenants.json"

    return write


def statuses(server, *keys):
    return [server.as_caller(key).get("/v1/models")[0] for key in keys]


def test_keys_are_added_replaced_and_revoked_and_a_bad_file_changes_nothing(serve, write_tenants):
    flags = write_tenants(a={}, b={})
    server = serve(*flags, "--api-key", "root")
    prompt = tokens(0, BLOCK + 1)
    server.as_caller("a").complete(prompt, 1)
    kept = server.as_caller("b").call("GET", "/v1/models")
    kept.connection.getresponse().read()
    write_tenants(a={"api_key": "new"}, c={})
    assert "tenants: 3" in server.reload()
    keys, expected = ("a", "b", "new", "c", "root"), [401, 401, 200, 200, 200]
    assert statuses(server, *keys) == expected
    kept.connection.request("GET", "/v1/models", headers={"x-api-key": "b"})
    assert kept.result()[0] == 401
    assert [cached(server.as_caller(key).complete(prompt, 1)) for key in ("new", "c")] == [BLOCK, 0]
    for text, fault in ('{"tenants": [', "JSON"), ("{}", "is required"):
        flags[1].write_text(text)
        assert fault in server.reload().partition("Keeping the old tenants")[2]
        assert statuses(server, *keys) == expected
    write_tenants()
    server.reload()
    assert statuses(server, "c", "root") == [401, 200]


@pytest.mark.bulk
def test_a_link_that_is_turned_as_in_kubernetes_needs_no_signal(
    start_store, write_tenants, tmp_path
):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        write_tenants(**{name: {}})[1].rename(tmp_path / name / "tenants.json")
    (tmp_path / "..data").symlink_to("old")
    (tmp_path / "tenants.json").symlink_to("..data/tenants.json")
    store = start_store("--ram-cache", "4MiB", "--tenants", tmp_path / "tenants.json")
    callers = [store.as_caller(key) for key in ("old", "new")]
    assert [each.call("DELETE", "/v1/cache").result()[0] for each in callers] == [200, 401]
    (tmp_path / "next").symlink_to("new")
    (tmp_path / "next").replace(tmp_path / "..data")
    wait_for(lambda: "Reloaded" in store.log())
    assert [each.call("DELETE", "/v1/cache").result()[0] for each in callers] == [401, 200]


@pytest.mark.parametrize("behind_gate", [False, True])
def test_a_revoked_key_loses_its_requests_and_others_keep_theirs(
    serve, endless_model, write_tenants, behind_gate
):
    flags = write_tenants(a={}, b={})
    engine = serve("--max-num-seqs", 2, *(() if behind_gate else flags), model=endless_model)
    with (
        Gate(engine.url, *flags, "--metrics-interval", "1h")
        if behind_gate
        else contextlib.nullcontext(engine) as server
    ):
        a, b = server.as_caller("a"), server.as_caller("b")
        streams = [each.send(COMPLETIONS, ENDLESS | {"stream": True}) for each in (a, b)]
        cut, going = (call.chunks() for call in streams)
        next(cut), next(going)
        queued = a.send(COMPLETIONS, ENDLESS)
        engine.wait_for_metrics(lambda found: found[WAITING] == 1)
        slow = http.client.HTTPConnection(*server.address)
        slow.request("POST", COMPLETIONS, headers={"x-api-key": "a", "Content-Length": 2})
        write_tenants(b={})
        server.reload()
        slow.send(b"{}")
        assert slow.getresponse().status == 401
        assert queued.result()[1]["error"]["code"] == "invalid_api_key"
        with pytest.raises((AssertionError, http.client.IncompleteRead)):
            list(cut)
        engine.wait_for_metrics(lambda found: (found[RUNNING], found[WAITING]) == (1, 0))
        assert next(going)
        for connection in slow, *streams:
            connection.close()


def test_a_revoked_stream_with_no_chunks_does_not_look_whole(serve, endless_model, write_tenants):
    server = serve(*write_tenants(a={}, b={}), model=endless_model)
    body = json.dumps(ENDLESS | {"stream": True})
    head = f"POST {COMPLETIONS} HTTP/1.0\r\nx-api-key: a\r\nContent-Length: {len(body)}\r\n\r\n"
    with server.connect() as client, client.makefile("rb") as reply:
        client.sendall((head + body).encode())
        assert reply.readline().split()[1] == b"200"
        write_tenants(b={})
        server.reload()
        with pytest.raises(ConnectionResetError):
            reply.read()


def test_erasing_all_reaches_the_replies_of_a_tenant_that_has_left(serve, write_tenants):
    server = serve(*write_tenants(a={}, b={"admin": True}), "--response-cache", "1MiB")
    server.as_caller("a").complete("Hi", 1)
    write_tenants(b={"admin": True})
    server.reload()
    assert server.metrics()["kvkeep_response_cache_bytes"] > 0
    assert server.as_caller("b").post("/reset_prefix_cache?reset_external=true")["success"]
    assert server.metrics()["kvkeep_response_cache_bytes"] == 0


def test_a_quota_and_an_admins_right_change(serve, write_tenants):
    block_bytes = BLOCK * KV_BYTES_PER_TOKEN
    server = serve(*write_tenants(a={"admin": True})).as_caller("a")

    def hit_of_a_repeat(seed):
        prompt = tokens(seed, 8 * BLOCK + 1)
        return [cached(server.complete(prompt, 1)) for _ in range(2)][1] // BLOCK

    assert hit_of_a_repeat(1) == 8
    assert server.post("/reset_prefix_cache")["success"]
    write_tenants(a={"cache_quota": 3 * block_bytes})
    server.reload()
    assert hit_of_a_repeat(2) == 3
    server.refusal("/reset_prefix_cache", {}, 403)
    write_tenants(a={})
    server.reload()
    assert hit_of_a_repeat(3) == 8


def test_a_tenant_opts_in_to_events_and_another_out(serve, write_tenants):
    server = serve(*write_tenants(a={"kv_events": True}, b={}), *events_flag())
    prompts = {"a": tokens(1, 20), "b": tokens(2, 20)}
    with Subscriber(server) as router:
        write_tenants(a={}, b={"kv_events": True})
        server.reload()
        for key, prompt in prompts.items():
            server.as_caller(key).complete(prompt, 1)
        router.wait_for(lambda: router.hit(prompts["b"]))
        assert not router.hit(prompts["a"])


def test_a_tenant_that_leaves_loses_its_stored_responses(serve, write_tenants):
    server = serve(*write_tenants(a={}, b={}))
    callers = [server.as_caller(key) for key in "ab"]
    ids = [each.post("/v1/responses", input="Hi", max_output_tokens=16)["id"] for each in callers]
    for tenants in {"b": {}}, {"a": {}, "b": {}}:
        write_tenants(**tenants)
        server.reload()
    found = [each.get(f"/v1/responses/{id}")[0] for each, id in zip(callers, ids, strict=True)]
    assert found == [404, 200]


def test_a_store_takes_new_keys_and_quotas_and_its_gate_a_new_tenant(
    start_store, connect, write_tenants
):
    flags = write_tenants(a={})
    store = start_store("--ram-cache", "16MiB", *flags)
    client = connect()
    with gated(*flags, "--store-socket", store.socket) as (upstream, gate):
        assert client.write(["one"], [bytes(8192)], owner="a").result()[0].name == "OK"
        write_tenants(a={"cache_quota": 4096}, b={})
        for server in store, gate:
            assert server.as_caller("b").call("DELETE", "/v1/cache").result()[0] == 401
            server.reload()
        assert client.write(["two"], [bytes(8192)], owner="a").result()[0].name == "REFUSED"
        assert gate.as_caller("b").complete("Hi", 1)["choices"]
        assert upstream.last_body()["kv_transfer_params"]
        assert [server.as_caller("b").erase()[0] for server in (store, gate)] == [200, 200]
    write_tenants(b={})
    store.reload()
    assert client.write(["three"], [bytes(8192)], owner="a").result()[0].name == "OK"
