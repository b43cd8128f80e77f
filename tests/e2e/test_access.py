"""Who may call `serve` and `gate`, and what one caller can take from another."""

import contextlib
import json
import resource
import socket

import pytest
from gate_mock import Exchange, Gate, Upstream
from harness import (
    CHAT,
    COMPLETIONS,
    GREEDY,
    LLAMA,
    RUNNING,
    WAITING,
    Call,
    Server,
    run,
    user,
    wait_for,
)

FOREIGN = "https://pages.example"
ASK = {"prompt": "Hi", "max_tokens": 1}
MAX_BODY_BYTES = 16 << 20


@pytest.fixture(scope="module")
def upstream():
    with Upstream() as mock:
        yield mock


@pytest.fixture(params=["serve", "gate"])
def command(request, upstream):
    """The words that start either kind of server."""
    target = {"serve": LLAMA, "gate": f"--upstream={upstream.url}"}[request.param]
    return request.param, target, "--port", 0


@pytest.fixture
def start(command, upstream):
    def started(*flags, **options):
        if command[0] == "serve":
            return servers.enter_context(Server(*flags, **options))
        return servers.enter_context(Gate(upstream.url, *flags, **options))

    with contextlib.ExitStack() as servers:
        yield started


@pytest.fixture
def tenants(tmp_path):
    """Their keys are their names."""
    entries = {
        "clinic": {},
        "lawyer": {},
        "urgent": {"min_priority": -1},
        "batch": {"min_priority": 1},
        "operator": {"admin": True},
    }
    listed = [{"name": name, "api_key": name} | rest for name, rest in entries.items()]
    (tmp_path / "tenants.json").write_text(json.dumps({"tenants": listed}))
    return "--tenants", tmp_path / "tenants.json"


def reply(server, method, path, headers, body=None):
    with contextlib.closing(Call(server.address, method, path, body, headers)) as call:
        response = call.connection.getresponse()
        response.read()
        return response


def head(length, *lines):
    fields = "".join(f"{line}\r\n" for line in (f"Content-Length: {length}", *lines))
    return f"POST {COMPLETIONS} HTTP/1.1\r\n{fields}\r\n".encode()


def test_with_no_key_a_foreign_origin_or_host_gets_403_on_every_route(start):
    server = start()
    routes = [
        *(("POST", path) for path in (COMPLETIONS, CHAT, "/v1/messages", "/reset_prefix_cache")),
        *(("GET", path) for path in ("/", "/health", "/metrics", "/v1/models", "/absent")),
        ("DELETE", "/v1/cache"),
        ("OPTIONS", CHAT),
    ]
    for headers in ({"Origin": FOREIGN}, {"Origin": "null"}, {"Host": "pages.example"}):
        for method, path in routes:
            assert reply(server, method, path, headers).status == 403, (headers, path)
    rebound = {"Host": "pages.example", "Origin": "http://pages.example"}
    assert reply(server, "POST", COMPLETIONS, rebound, ASK).status == 403
    for own in ({}, {"Origin": server.url}, {"Host": "localhost:1234"}):
        assert reply(server, "POST", COMPLETIONS, own, ASK).status == 200


def test_an_allowed_page_can_read_replies_streams_and_errors(start):
    server = start("--allowed-origins", f"https://other.example,{FOREIGN}", "--api-key", "key")
    asking = {
        "Origin": FOREIGN,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization, content-type",
    }
    preflight = reply(server, "OPTIONS", CHAT, asking)
    assert (preflight.status, preflight.headers["Access-Control-Allow-Origin"]) == (204, FOREIGN)
    assert "POST" in preflight.headers["Access-Control-Allow-Methods"]
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization, content-type"

    keyed = {"Origin": FOREIGN, "Authorization": "Bearer key"}
    for status, path, headers, body in [
        (200, COMPLETIONS, keyed, ASK),
        (200, COMPLETIONS, keyed, ASK | {"stream": True}),
        (400, COMPLETIONS, keyed, b"{"),
        (401, COMPLETIONS, {"Origin": FOREIGN}, ASK),
        (404, "/absent", keyed, ASK),
        (413, COMPLETIONS, keyed | {"Content-Length": MAX_BODY_BYTES + 1}, None),
    ]:
        response = reply(server, "POST", path, headers, body)
        assert response.status == status
        assert response.headers.get_all("Access-Control-Allow-Origin") == [FOREIGN]

    unlisted = {"Origin": "https://unlisted.example"}
    assert reply(server, "OPTIONS", CHAT, asking | unlisted).status == 403
    response = reply(server, "GET", "/metrics", unlisted | {"Host": "service.example"})
    assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, None)


def test_with_no_key_the_lists_let_in_only_those_on_them(start):
    server = start("--allowed-hosts", "llm.example", "--allowed-origins", FOREIGN)
    for headers, status in [
        ({"Host": "llm.example:443", "Origin": FOREIGN}, 200),
        ({"Host": "llm.example", "Origin": "https://llm.example"}, 200),
        ({"Host": "llm.example", "Origin": "https://unlisted.example"}, 403),
        ({"Host": "unlisted.example", "Origin": FOREIGN}, 403),
    ]:
        assert reply(server, "POST", COMPLETIONS, headers, ASK).status == status


def test_listening_beyond_loopback_needs_a_key_or_leave(command, start):
    result = run(*command, "--host", "0.0.0.0")
    assert result.returncode == 1
    assert "--allow-unauthenticated" in result.stderr
    for flags in (("--allow-unauthenticated",), ("--api-key", "key")):
        assert start("--host", "0.0.0.0", *flags).get("/health")[0] == 200


def test_an_empty_key_stops_the_start(command, start, monkeypatch, tmp_path):
    def refusal(*flags):
        result = run(*command, *flags)
        assert result.returncode != 0
        return result.stderr

    assert "must not be empty" in refusal("--api-key", "")
    assert "must not be empty" in refusal("--api-key", "--allow-unauthenticated")
    (tmp_path / "t.json").write_text('{"tenants": [{"name": "a", "api_key": ""}]}')
    assert "must not be empty" in refusal("--tenants", tmp_path / "t.json")
    for blank in ("", " \n") if command[0] == "gate" else ():
        with monkeypatch.context() as patch:
            patch.setenv("KVKEEP_UPSTREAM_API_KEY", blank)
            assert "must not be empty" in refusal()
    monkeypatch.setenv("KVKEEP_API_KEY", "")
    assert "KVKEEP_API_KEY: must not be empty" in refusal()
    assert start("--api-key", "key").get("/v1/models")[0] == 401


def test_the_key_is_checked_before_the_body_is_invited(start):
    server = start("--api-key", "key")
    for key, status in (("key", b"100"), ("wrong", b"401")):
        with server.connect() as client:
            client.sendall(head(9, "Expect: 100-continue", f"Authorization: Bearer {key}"))
            assert client.recv(12) == b"HTTP/1.1 " + status


@pytest.mark.parametrize("key", ["none", "lawyer"])
def test_unfinished_uploads_leave_room_for_a_tenants_large_request(start, tenants, key):
    server = start(*tenants)
    upload = head(MAX_BODY_BYTES, f"Authorization: Bearer {key}") + b" " * (MAX_BODY_BYTES - 1)
    with contextlib.ExitStack() as uploads:
        for _ in range(17):
            uploads.enter_context(server.connect()).sendall(upload)
        large = json.dumps(ASK).encode() + b" " * (1 << 20)
        assert server.as_caller("clinic").send(COMPLETIONS, large).result()[0] == 200


def test_idle_connections_with_no_key_leave_descriptors_for_a_tenant(start):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    server = start("--api-key", "key", preexec_fn=few_files)
    with contextlib.ExitStack() as idle:
        first, *_ = (idle.enter_context(server.connect()) for _ in range(100))
        server.as_caller("key").post(COMPLETIONS, **ASK)
        assert first.recv(1, socket.MSG_DONTWAIT) == b""
    assert "open files" not in server.log()


def test_only_an_admins_scrape_names_tenants(serve, tenants):
    server = serve(*tenants)
    for name in ("clinic", "lawyer"):
        server.as_caller(name).complete([1, 2, 3], 1)
    for caller in (server, server.as_caller("wrong"), server.as_caller("clinic")):
        page = caller.get("/metrics")[1]
        assert not any(word in page for word in ("tenant=", "clinic", "lawyer", "operator"))
        assert caller.metrics()["kvkeep_tenant_prompt_tokens_total"] == 6
    assert server.as_caller("operator").metrics()["kvkeep_tenant_prompt_tokens_total/clinic"] == 3


def test_a_tenant_at_priority_minus_one_cannot_push_another_out(serve, tenants, endless_model):
    server = serve(*tenants, "--max-num-seqs", 1, "--max-waiting-requests", 16, model=endless_model)
    pushy, other = server.as_caller("lawyer"), server.as_caller("clinic")
    endless = GREEDY | {"prompt": "Hi", "max_tokens": 10**6, "priority": -1}
    holder = pushy.send(COMPLETIONS, endless)
    server.wait_for_metrics(lambda found: found[RUNNING] == 1)
    queued = [pushy.send(COMPLETIONS, ASK | {"priority": -1}) for _ in range(16)]
    server.wait_for_metrics(lambda found: found[WAITING] == 16)
    calls = [other.send(COMPLETIONS, ASK) for _ in range(8)]
    server.wait_for_metrics(lambda found: found["kvkeep_refusals_total/queue_full"] == 8)
    holder.close()
    assert [call.result()[0] for call in calls] == [200] * 8
    assert sorted(call.result()[0] for call in queued) == [200] * 8 + [429] * 8


def test_a_request_gets_no_better_priority_than_its_tenants(tenants, tmp_path):
    log = tmp_path / "requests.jsonl"
    expected = {"clinic": 0, "urgent": -1, "batch": 1, "operator": -5}
    with Server(*tenants, "--request-log", log) as server:
        for name in expected:
            caller = server.as_caller(name)
            caller.post(COMPLETIONS, **ASK, priority=-5)
            for path in (CHAT, "/v1/messages"):
                caller.post(path, messages=user("Hi"), max_tokens=1, priority=-5)
        server.stop()
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert len(lines) == 3 * len(expected)
    assert {(line["tenant"], line["priority"]) for line in lines} == set(expected.items())


def test_the_gate_gives_no_better_priority_than_a_tenants(tenants):
    with (
        Upstream(Exchange.hang) as mock,
        Gate(mock.url, *tenants, "--max-num-seqs", 1) as gate,
    ):
        calls = {}
        for name, priority in (("operator", 0), ("clinic", 0), ("lawyer", -9), ("urgent", -9)):
            calls[name] = gate.as_caller(name).send(CHAT, {"user": name, "priority": priority})
            gate.wait_until("requests_running/interactive", 1)
            gate.wait_until("requests_waiting/interactive", len(calls) - 1)
        with contextlib.closing(gate.as_caller("batch").send(CHAT, {})):
            gate.wait_until("requests_waiting/background", 1)
        for count, name in enumerate(("operator", "urgent", "clinic", "lawyer"), 1):
            wait_for(lambda count=count: len(mock.calls) == count)
            assert json.loads(mock.calls[-1].data)["user"] == name
            calls[name].close()
