"""HTTPS on the ports of `serve`, `gate` and `store`, and in kvkeep's own clients."""

import contextlib
import json
import random
import shutil
import ssl

import pytest
from certificates import Authority, openssl
from gate_mock import Gate
from harness import (
    COMPLETIONS,
    GREEDY,
    HELD,
    LLAMA,
    RUNNING,
    Call,
    Server,
    run,
    together,
    wait_for,
)

RAM = "--ram-cache", "16MiB"


def https(certificate, key):
    return "--ssl-certfile", certificate, "--ssl-keyfile", key


def get(server, path, tls, **headers):
    return Call(server.address, "GET", path, None, headers, tls).result()


def ask_again(call, path):
    """The status of another request on a call's connection, which must still be open."""
    call.connection.auto_open = False
    call.connection.request("GET", path)
    response = call.connection.getresponse()
    response.read()
    return response.status


def kept_alive(server, tls):
    call = Call(server.address, "GET", "/health", None, tls=tls)
    call.connection.getresponse().read()
    return call


@pytest.fixture(scope="module")
def own(authority):
    return authority.issue("own")


@pytest.fixture(scope="module")
def caller(authority):
    return authority.issue("caller", "DNS:caller")


@pytest.fixture(scope="module")
def secure(authority, own, caller, endless_model):
    """A server that requires certificates, as seen by a client that has one."""
    with Server(*https(*own), "--ssl-ca-certs", authority.file, model=endless_model) as server:
        server.tls = authority.client(*caller)
        yield server


@pytest.fixture
def renewable(own, tmp_path):
    return [tmp_path / shutil.copy(file, tmp_path) for file in own]


def test_replies_and_streams_arrive_whole(secure):
    assert secure.url.startswith("https://")
    body = GREEDY | {"prompt": "Hi", "max_tokens": 40, "logprobs": 5}
    # Many records in each direction.
    padded = json.dumps(body).encode() + b" " * (1 << 20)
    text = secure.send(COMPLETIONS, padded).result()[1]["choices"][0]["text"]
    for chunks in together(lambda _: secure.stream(COMPLETIONS, **body), range(4)):
        assert "".join(c["choices"][0]["text"] for c in chunks if c["choices"]) == text
    assert "<html" in secure.get("/")[1]


@pytest.mark.parametrize("says_goodbye", [False, True])
def test_a_client_that_leaves_is_noticed(secure, says_goodbye):
    call = secure.send(COMPLETIONS, GREEDY | {"prompt": "Hi", "max_tokens": 10**6})
    secure.wait_for_metrics(lambda found: found[RUNNING] == 1)
    if says_goodbye:
        with contextlib.suppress(OSError):
            call.connection.sock.unwrap()
    else:
        call.close()
    assert secure.wait_until_idle()[HELD] == 0
    call.close()


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_a_reply_that_ends_the_connection_is_marked_as_whole(secure, authority, caller, version):
    tls = authority.client(*caller)
    tls.maximum_version = version
    options = {"server_hostname": "127.0.0.1", "suppress_ragged_eofs": False}
    with tls.wrap_socket(secure.connect(), **options) as client, client.makefile("rb") as reply:
        client.sendall(b"GET /v1/models HTTP/1.0\r\n\r\n")
        assert reply.read().split()[1] == b"200"


def test_only_probes_are_answered_without_a_certificate(secure, authority, stranger):
    assert get(secure, "/health", authority.client())[0] == 200
    for path in "/v1/models", "/metrics", "/":
        status, reply = get(secure, path, authority.client())
        assert (status, reply["error"]["code"]) == (403, "client_certificate_required")
        assert secure.get(path)[0] == 200
    with pytest.raises(ssl.SSLError, match="UNKNOWN_CA"):
        get(secure, "/v1/models", authority.client(*stranger.issue("caller")))
    assert "A client at 127.0.0.1: TLS failed: its certificate is not trusted" in secure.log()


def test_plain_http_is_told_to_use_https(secure):
    status, reply = get(secure, "/health", None)
    assert (status, reply["error"]["code"]) == (400, "https_required")


def test_stalled_and_broken_handshakes_hold_up_nobody(secure):
    hello = b"\x16\x03\x01\x00\x40"
    with contextlib.ExitStack() as stack:
        stalled, broken = ([stack.enter_context(secure.connect()) for _ in range(20)] for _ in "ab")
        for seed, (one, other) in enumerate(zip(stalled, broken, strict=True)):
            one.sendall(hello)
            other.sendall(hello + random.Random(seed).randbytes(64))
        assert all(each.recv(1) == b"\x15" for each in broken)  # An alert.
        assert secure.get("/v1/models")[0] == 200


def test_the_servers_own_origin_is_the_one_with_https(secure):
    assert get(secure, "/v1/models", secure.tls, Origin=secure.url)[0] == 200
    assert get(secure, "/v1/models", secure.tls, Origin=secure.url.replace("s:", ":"))[0] == 403


def test_a_gate_speaks_tls_on_both_sides_and_renews_its_client_certificate(
    secure, authority, stranger, own, caller, tmp_path
):
    certificate, key = (shutil.copy(file, tmp_path) for file in stranger.issue("gate"))
    client = "--ca-file", authority.file, "--cert-file", certificate, "--key-file", key
    with Gate(secure.url, *https(*own), *client, "--metrics-interval", "1h") as gate:
        gate.tls = authority.client()
        gate.refusal(COMPLETIONS, {"prompt": "Hi"}, 502)
        for source, target in zip(caller, (certificate, key), strict=True):
            shutil.copy(source, target)
        assert "Renewed the upstream's certificates" in gate.reload()
        assert len(gate.stream(COMPLETIONS, prompt="Hi", max_tokens=3, **GREEDY)) >= 3
        assert gate.get("/ready")[0] == 200


def test_bench_shows_a_client_certificate(secure, authority, caller):
    words = "bench", secure.url, "--completions", "--requests", 1, "--ca-file", authority.file
    words += "--prefix-tokens", 8, "--output-tokens", 1
    assert "needs a client certificate" in run(*words).stderr
    assert run(*words, "--cert-file", caller[0], "--key-file", caller[1]).returncode == 0


def test_sighup_renews_the_certificate_and_drops_no_connection(
    start_store, authority, stranger, renewable
):
    store = start_store(*RAM, *https(*renewable))
    with contextlib.closing(kept_alive(store, authority.client())) as old:
        new = stranger.issue("new")
        shutil.copy(new[0], renewable[0])
        assert "not that of the first certificate" in store.reload()
        assert get(store, "/health", authority.client())[0] == 200
        shutil.copy(new[1], renewable[1])
        assert "Renewed the port's certificates" in store.reload()
        assert get(store, "/health", stranger.client())[0] == 200
        with pytest.raises(ssl.SSLCertVerificationError):
            get(store, "/health", authority.client())
        assert ask_again(old, "/health") == 200


@pytest.mark.bulk
def test_a_certificate_is_renewed_with_no_signal_too(start_store, stranger, renewable):
    store = start_store(*RAM, *https(*renewable))
    for source, target in zip(stranger.issue("new"), renewable, strict=True):
        shutil.copy(source, target)
    wait_for(lambda: "Renewed" in store.log())
    assert get(store, "/health", stranger.client())[0] == 200


def test_a_ca_that_is_taken_out_loses_its_open_connections(
    start_store, authority, stranger, own, caller, tmp_path
):
    trusted = tmp_path / "trusted.pem"
    trusted.write_text(authority.file.read_text() + stranger.file.read_text())
    store = start_store(*RAM, *https(*own), "--ssl-ca-certs", trusted)
    calls = [kept_alive(store, authority.client(*c)) for c in (caller, stranger.issue("caller"))]
    assert [ask_again(call, "/metrics") for call in calls] == [200, 200]
    shutil.copy(authority.file, trusted)
    store.reload()
    assert [ask_again(call, "/metrics") for call in calls] == [200, 403]
    for call in calls:
        call.close()


def test_one_file_from_windows_may_hold_the_chain_and_the_key(start_store, authority, tmp_path):
    middle = Authority(tmp_path, "middle", authority)
    certificate, key = middle.issue("own")
    joined = "".join("\ufeff" + file.read_text() for file in (certificate, middle.file, key))
    (tmp_path / "all é.pem").write_text(joined, newline="\r\n")
    store = start_store(*RAM, "--ssl-certfile", tmp_path / "all é.pem")
    assert get(store, "/health", authority.client())[0] == 200


def test_a_bad_file_is_named_with_its_fault(authority, own, caller, tmp_path):
    certificate, key = own
    locked, binary, cut = (tmp_path / name for name in ("locked", "binary", "cut"))
    openssl("pkey", "-in", key, "-aes128", "-passout", "pass:word", "-out", locked)
    openssl("x509", "-in", certificate, "-outform", "DER", "-out", binary)
    cut.write_text(certificate.read_text() + authority.file.read_text()[:200])
    dates = "-not_before", "20200101000000Z", "-not_after", "20200102000000Z"
    expired = authority.issue("expired", "DNS:old", *dates)
    for flags, fault in [
        (https(certificate, caller[1]), f"{caller[1]} has a key that is not that of"),
        (https(certificate, locked), f"{locked} has an encrypted key"),
        (https(key, certificate), f"{key} has no certificate"),
        (https(binary, key), f"{binary} has no certificate in PEM form"),
        (https(cut, key), f"{cut} has a damaged certificate"),
        (https(*expired), "has expired"),
        (https(certificate, tmp_path / "absent"), "absent: No such file"),
        (https(certificate, "/dev/null"), "not a regular file"),
        (("--ssl-certfile", certificate), f"{certificate} has no private key"),
        ((*https(*own), "--ssl-ca-certs", key), f"{key} has no certificate"),
        (("--ssl-ca-certs", authority.file), "need --ssl-certfile"),
    ]:
        result = run("serve", LLAMA, "--port", 0, *flags)
        assert (result.returncode, fault in result.stderr) == (1, True), result.stderr
