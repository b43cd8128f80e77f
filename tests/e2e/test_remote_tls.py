"""rediss://, against real Valkey servers that require a certificate of each client."""

import contextlib
import shutil
from urllib.parse import urlencode

import pytest
from harness import BLOCK, run, tier, tokens, wait_for
from store_client import Store, Tiers
from valkey import Cluster, Valkey

KEYS = [f"key {i}" for i in range(12)]
# Larger than what a socket takes at once, and than a record.
VALUES = [bytes([i]) * (3 << 20 if i == 0 else 20_000 + i) for i in range(len(KEYS))]


@pytest.fixture(scope="module")
def by_address(authority):
    return *authority.issue("by-address"), authority.file


@pytest.fixture(scope="module")
def by_name(authority):
    return *authority.issue("by-name", "DNS:localhost"), authority.file


@pytest.fixture(scope="module")
def shared_valkey(by_address):
    with Valkey(password="hunter2", tls=by_address) as server:
        yield server


def with_files(url, certificate, key, ca):
    return (
        f"{url}?{urlencode({'ssl_certfile': certificate, 'ssl_keyfile': key, 'ssl_ca_certs': ca})}"
    )


@pytest.fixture
def open_store(key_file):
    with contextlib.ExitStack() as stores:
        yield lambda url: stores.enter_context(
            Store(Tiers(remote_url=url, key_file=key_file, timeout_seconds=60))
        )


def write_all(store):
    store.write(KEYS, VALUES).result()
    store.flush()


def read_all(store):
    copies = [bytearray(len(value)) for value in VALUES]
    store.read(KEYS, copies).result()
    return copies


def test_replicas_share_blocks_and_the_password_is_in_no_log(
    serve, cold, shared_valkey, by_address, key_file
):
    url = with_files(shared_valkey.url, *by_address)
    flags = "--remote-cache", url, "--cache-key-file", key_file, "--cache-timeout", "60s"
    prompt = tokens(1, 20 * BLOCK + 1)
    first = serve(*flags)
    assert first.ask_like(cold, prompt) == 0
    first.stop()
    second = serve(*flags)
    assert second.ask_like(cold, prompt) == 20 * BLOCK
    assert "Remote cache: rediss://127.0.0.1" in second.log()
    assert "hunter2" not in second.log()


def test_a_clusters_nodes_must_have_their_own_name_or_the_urls(open_store, by_name, authority):
    with Cluster(tls=by_name) as cluster:
        url = with_files(cluster.url.replace("127.0.0.1", "localhost"), *by_name)
        write_all(open_store(url))  # The nodes announce addresses, which no certificate has.
        assert all(node.block_keys() for node in cluster.nodes)
        assert read_all(open_store(url)) == VALUES

        def certify_last_node(hosts):
            certificate, key = authority.issue("node", hosts)
            cluster.nodes[-1].call(
                "CONFIG", "SET", "tls-cert-file", certificate, "tls-key-file", key
            )
            return read_all(open_store(url))

        assert certify_last_node("DNS:other.test") != VALUES
        assert certify_last_node("IP:127.0.0.1") == VALUES


def test_an_erasure_reaches_valkeys_replica(open_store, by_address):
    with (
        Valkey("--repl-diskless-sync-delay", 0, tls=by_address) as primary,
        Valkey("--replicaof", "127.0.0.1", primary.port, tls=by_address) as replica,
    ):
        store = open_store(with_files(primary.url, *by_address))
        write_all(store)
        wait_for(lambda: len(replica.block_keys()) == len(KEYS))
        wait_for(lambda: "state=online" in primary.call("INFO", "replication"))
        assert store.erase("default").pending_tiers == []
        assert replica.block_keys() == []


def test_a_link_that_fails_says_why(
    start_store, connect, shared_valkey, by_address, stranger, key_file
):
    url, (certificate, key, ca) = shared_valkey.url, by_address
    with Valkey() as plain:
        cases = {
            "its certificate is not trusted": with_files(url, certificate, key, stranger.file),
            "is not for localhost": with_files(url.replace("127.0.0.1", "localhost"), *by_address),
            "certificate required": f"{url}?ssl_ca_certs={ca}",
            "needs rediss://": url.replace("rediss", "redis"),
            "is that its TLS port?": with_files(plain.url.replace("redis", "rediss"), *by_address),
        }
        for cause, each in cases.items():
            store = start_store("--remote-cache", each, "--cache-key-file", key_file)
            connect().lookup(["key"]).result()
            wait_for(lambda store=store: "warning" in store.log())
            assert cause in store.log()
            store.kill()
    result = run(
        "serve",
        "absent.gguf",
        "--cache-key-file",
        key_file,
        "--remote-cache",
        f"{url}?ssl_certfile={ca}",
    )
    assert f"{ca} has no private key" in result.stderr


def test_new_connections_use_renewed_files_and_never_bad_ones(
    serve, by_address, stranger, key_file, tmp_path
):
    files = [tmp_path / shutil.copy(file, tmp_path) for file in by_address]
    with Valkey(tls=by_address) as valkey:
        url = with_files(valkey.url, *files)
        server = serve(
            "--remote-cache", url, "--cache-key-file", key_file, "--cache-timeout", "60s"
        )

        def reconnects(seed):
            valkey.call("CLIENT", "KILL", "TYPE", "normal")
            before = len(valkey.block_keys())
            server.complete(tokens(seed, BLOCK + 1), 1)
            return wait_for(lambda: len(valkey.block_keys()) > before)

        files[1].write_text("half written")
        assert "Keeping the remote cache's old certificates" in server.reload()
        assert reconnects(1)
        assert server.metrics()[tier("errors_total", "remote")] == 0
        new = *stranger.issue("renewed"), stranger.file
        for source, target in zip(new, files, strict=True):
            shutil.copy(source, target)
        assert "Keeping" not in server.reload()
        names = "tls-cert-file", "tls-key-file", "tls-ca-cert-file"
        valkey.call(
            "CONFIG", "SET", *(word for pair in zip(names, new, strict=True) for word in pair)
        )
        assert reconnects(2)
