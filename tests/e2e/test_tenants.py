"""API keys, what tenants can see of each other, and erasure."""

import json
import shutil

import pytest
from harness import (
    CHAT,
    COMPLETIONS,
    GREEDY,
    LLAMA,
    RUNNING,
    Server,
    cached,
    pool,
    run,
    tier,
    tokens,
)
from valkey import Valkey

PROMPT = tokens(1, 1001)
TENANTS = [
    {"name": "a", "api_key": "key-a"},
    {"name": "ab", "api_key": "key-ab"},
    {"name": "small", "api_key": "key-small", "cache_quota": "80KiB"},
    {"name": "ops", "api_key": "key-ops", "admin": True},
]


@pytest.fixture
def tenants(tmp_path):
    path = tmp_path / "tenants.json"
    path.write_text(json.dumps({"tenants": TENANTS}))
    return "--tenants", path


@pytest.fixture
def disk(tmp_path):
    return "--disk-cache", tmp_path / "cache", "--disk-cache-size", "16MiB", "--cache-timeout", "1m"


def hit(server, name, prompt=PROMPT, **extra):
    return cached(server.as_caller(f"key-{name}").complete(prompt, 1, **extra))


def test_every_route_but_health_and_metrics_needs_a_key(serve):
    server = serve("--api-key", "key-main")
    for caller in (server, server.as_caller("key-mai"), server.as_caller("KEY-MAIN")):
        for path in (COMPLETIONS, CHAT, "/tokenize", "/reset_prefix_cache"):
            assert caller.refusal(path, {}, 401)["code"] == "invalid_api_key"
        assert caller.get("/v1/models")[0] == caller.get("/v1/models/test")[0] == 401
        assert caller.call("DELETE", "/v1/cache").result()[0] == 401
        assert caller.get("/health")[0] == caller.get("/metrics")[0] == 200
    assert server.as_caller("key-main").client().models.list().data[0].id == "test"
    assert server.as_caller("key-main").client().models.retrieve("test").id == "test"
    assert server.as_caller("key-main").post("/reset_prefix_cache") == {"success": True}
    assert "key-main" not in server.log()


def test_the_key_can_come_from_the_environment(serve):
    server = serve(environment={"KVKEEP_API_KEY": "key-main"})
    assert server.get("/v1/models")[0] == 401
    assert server.as_caller("key-main").get("/v1/models")[0] == 200


@pytest.mark.parametrize("name", ["ram", "disk", "remote"])
def test_tenants_share_nothing_in_any_tier(tenants, disk, key_file, name):
    with Valkey() as valkey:
        remote = "--remote-cache", valkey.url, "--cache-key-file", key_file, "--cache-timeout", "1m"
        flags = {"ram": ("--ram-cache", "8MiB"), "disk": disk, "remote": remote}[name]
        with Server(*pool(1024), *tenants, *flags) as server:
            assert hit(server, "a", cache_salt="bc") == 0
            assert hit(server, "ab", cache_salt="bc") == 0
            assert hit(server, "ab", cache_salt="c") == 0
            assert hit(server, "a", cache_salt="bc") == 992
            assert server.metrics()[tier("hits_total", name)] > 0
            server.stop()
        if name != "ram":
            with Server(*tenants, *flags) as server:
                assert hit(server, "ops", cache_salt="bc") == 0
                assert hit(server, "a", cache_salt="bc") == 992


def test_erasure_is_for_good_and_for_the_caller_only(tenants, disk, tmp_path):
    flags = *pool(1024), *tenants, *disk, "--ram-cache", "8MiB"
    with Server(*flags) as server:
        for name in ("ab", "a"):
            hit(server, name)
        hit(server, "a", tokens(2, 1001))
        before = server.wait_until_written()[tier("bytes", "disk")]
        shutil.copytree(tmp_path / "cache", tmp_path / "backup")
        assert server.as_caller("key-a").erase() == (200, ["pool", "ram", "disk"], [])
        assert server.metrics()[tier("bytes", "disk")] == before / 3
        assert hit(server, "a", tokens(2, 1001)) == 0
    for restored in (False, True):
        if restored:
            shutil.rmtree(tmp_path / "cache")
            shutil.copytree(tmp_path / "backup", tmp_path / "cache")
        with Server(*flags) as server:
            assert hit(server, "a") == 0
            assert hit(server, "ab") == 992


@pytest.mark.threads
def test_erasure_covers_a_request_that_is_still_running(serve, disk, endless_model):
    server = serve(*disk, model=endless_model)
    call = server.send(
        COMPLETIONS, {"prompt": PROMPT, "max_tokens": 10**6, "stream": True} | GREEDY
    )
    chunks = call.chunks()
    next(chunks)
    assert server.erase()[0] == 200
    generated = server.metrics()["vllm:generation_tokens_total"]
    server.wait_for_metrics(lambda found: found["vllm:generation_tokens_total"] > generated + 64)
    assert server.metrics()[RUNNING] == 1
    call.close()
    server.wait_until_idle()
    assert server.wait_until_written()[tier("bytes", "disk")] == 0
    assert cached(server.complete(PROMPT, 1)) == 0
    assert cached(server.complete(PROMPT, 1)) == 992


def test_only_an_admin_acts_on_others(serve, tenants, disk):
    server = serve(*tenants, *disk)
    user, admin = server.as_caller("key-a"), server.as_caller("key-ops")
    hit(server, "ab")
    assert user.refusal("/reset_prefix_cache", {}, 403)["code"] == "admin_key_required"
    for caller, path, body, status in [
        (user, "/v1/cache", {"tenant": "ab"}, 403),
        (user, "/v1/cache", {"tenant": "nobody"}, 403),
        (admin, "/v1/cache", {"tennant": "ab"}, 400),
        (admin, "/v1/cache?tenant=ab", None, 400),
    ]:
        assert caller.call("DELETE", path, body).result()[0] == status
    assert hit(server, "ab") == 992
    assert admin.erase(tenant="ab")[0] == 200
    assert hit(server, "ab") == 0


@pytest.mark.parametrize("by_name", [True, False])
def test_a_tenant_that_has_left_can_still_be_erased(tenants, disk, by_name):
    with Server(*tenants, *disk) as server:
        hit(server, "a")
        server.stop()
    with Server("--api-key", "key-ops", *disk) as server:
        admin = server.as_caller("key-ops")
        assert server.metrics()[tier("bytes", "disk")] > 0
        if by_name:
            admin.erase(tenant="a")
        else:
            admin.post("/reset_prefix_cache?reset_external=true")
        assert server.metrics()[tier("bytes", "disk")] == 0


def test_a_reset_reaches_the_disk_only_when_asked(serve, tenants, disk):
    server = serve(*tenants, *disk)
    admin = server.as_caller("key-ops")
    hit(server, "a")
    server.wait_until_written()
    admin.post("/reset_prefix_cache")
    assert server.metrics()["kvkeep_kv_cache_bytes/cached"] == 0
    assert hit(server, "a") == 992
    assert admin.post("/reset_prefix_cache?reset_external=True")["success"]
    assert hit(server, "a") == 0


def test_a_quota_bounds_what_a_tenant_keeps(serve, tenants, disk):
    server = serve(*tenants, *disk)
    hit(server, "small")
    assert server.wait_until_written()[tier("bytes", "disk")] <= 80 << 10
    server.wait_for_metrics(lambda found: found["kvkeep_kv_cache_bytes/cached"] == 80 << 10)
    assert 160 <= hit(server, "small") <= 320
    assert [hit(server, "a"), hit(server, "a")] == [0, 992]


def test_a_tenants_file_from_windows_reads_the_same(serve, tmp_path):
    text = json.dumps({"tenants": TENANTS}, indent=2).replace("\n", "\r\n\r\n")
    (tmp_path / "t.json").write_bytes(text.encode("utf-8-sig"))
    assert serve("--tenants", tmp_path / "t.json").as_caller("key-a").get("/v1/models")[0] == 200


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([], "'tenants' must not be empty"),
        ([{"name": "a"}], "'tenants[0].api_key' is required"),
        ([{"name": "a", "api_key": "hunter2 "}], "no spaces"),
        ([{"name": "a", "api_key": "hunter2", "Admin": True}], 'unknown field "Admin"'),
        ([{"name": "a", "api_key": "hunter2", "admin": "false"}], "must be true or false"),
        ([{"name": "a", "api_key": "hunter2", "cache_quota": "lots"}], "must be a size"),
        ([{"name": name, "api_key": "hunter2"} for name in "ab"], "same API key"),
        ([{"name": "a", "api_key": key} for key in "xy"], "defined twice"),
    ],
)
def test_a_bad_tenants_file_names_its_fault_and_no_key(tmp_path, entries, message):
    (tmp_path / "t.json").write_text(json.dumps({"tenants": entries}))
    result = run("serve", LLAMA, "--port", 0, "--tenants", tmp_path / "t.json")
    assert result.returncode == 1
    assert message in result.stderr
    assert "hunter2" not in result.stderr
