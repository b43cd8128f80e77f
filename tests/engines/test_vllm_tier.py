"""KvkeepTier under vLLM's real connector and tiering manager: hits, faults and owners."""

import signal

import pytest
from harness import wait_for
from vllm_core import CHUNK_BYTES, CHUNKS, prompt

from kvkeep.errors import InvalidArgumentError, UnavailableError, UnsupportedError
from kvkeep.store import Store

A, B, C = map(prompt, range(3))


def as_owner(store, name, **options):
    return {"kvkeep_token": store.issue_token(name, **options).text}


def test_chunks_outlast_the_engine(start_core, tiny_llama, disk):
    first = start_core(tiny_llama, disk)
    assert first.hits(A) == 0
    first.store(A)
    assert first.counted() == {"missed/absent": CHUNKS, "stored": CHUNKS}
    first.close()

    second = start_core(tiny_llama, disk)
    assert second.hits(A) == CHUNKS
    assert second.counted() == {"hit": CHUNKS}
    assert second.hits(A[: len(A) // 2] + B[: len(B) // 2]) == CHUNKS // 2
    assert second.hits(A, cache_salt="other") == 0


def test_shutdown_writes_out_what_it_was_given(start_core, tiny_llama, disk):
    first = start_core(tiny_llama, disk)
    first.compute(*first.begin(A))
    first.close()
    assert start_core(tiny_llama, disk).hits(A) == CHUNKS


def test_a_flipped_byte_is_a_miss_and_is_mended(start_core, tiny_llama, disk):
    first = start_core(tiny_llama, disk)
    first.store(A)
    first.close()
    files = (path for path in disk["disk_cache"].rglob("*") if path.is_file())
    with max(files, key=lambda path: path.stat().st_size).open("r+b") as file:
        data = file.read()
        file.seek(place := len(data.rstrip(b"\0")) // 2)
        file.write(bytes([data[place] ^ 1]))

    second = start_core(tiny_llama, disk)
    assert second.hits(A) < CHUNKS
    assert second.counted() == {"hit": CHUNKS - 1, "missed/damaged": 1}
    second.store(A)
    assert second.hits(A) == CHUNKS


def test_a_prompt_that_came_in_parts_loses_its_end_first(start_core, tiny_llama, disk):
    """RAM decides, since the disk's order depends on how far behind its writer is."""
    core = start_core(tiny_llama, disk | {"ram_cache": "4MiB", "disk_cache_size": "2MiB"})
    keys, context = core.begin(tokens := prompt(3, 100))
    for start in range(0, len(keys), 10):
        core.compute(keys[start : start + 10], context)
        wait_for(lambda: not core.step())  # Until the tier has renewed the start, too.
    core.finish(context)
    assert 40 <= core.hits(tokens) < 100


@pytest.mark.parametrize("asks", [True, False], ids=["asks about its end", "asks nothing"])
def test_the_store_sees_a_request_once_and_whole(start_core, tiny_llama, disk, monkeypatch, asks):
    core = start_core(tiny_llama, disk)
    calls = []

    def recorded(method):
        def record(store, keys, *buffers, **scope):
            calls.append((method.__name__, [key[:-2] for key in keys]))
            return method(store, keys, *buffers, **scope)

        return record

    for method in (Store.lookup, Store.write, Store.renew):
        monkeypatch.setattr(Store, method.__name__, recorded(method))
    keys, context = core.begin(A)
    if asks:  # Backwards, as for a sliding window.
        for key in reversed(keys[-5:]):
            core.manager.lookup(key, context)
        core.step()
    for part in (keys[:10], keys[10:]):
        core.compute(part, context)
        wait_for(lambda: not core.step())
    core.finish(context)
    writes = [("write", keys[:10]), ("write", keys[10:])]
    assert calls == [("lookup", keys), *writes, ("renew", keys), ("renew", keys)]


def test_engines_share_a_daemon_also_after_its_restart(start_core, tiny_llama, daemon):
    first, second = (start_core(tiny_llama, daemon.options) for _ in range(2))
    first.store(A)
    assert second.hits(A) == CHUNKS
    daemon.stop()
    daemon.start()
    wait_for(lambda: second.hits(A) == CHUNKS)


def test_an_absent_daemon_gets_what_it_missed_when_that_is_next_used(
    start_core, tiny_llama, daemon
):
    daemon.stop()
    core = start_core(tiny_llama, daemon.options)
    assert core.hits(A) == 0
    core.store(A)
    assert core.counted() == {"missed/unavailable": CHUNKS, "unstored/unavailable": CHUNKS}

    daemon.start()
    wait_for(lambda: core.store(A) or "stored" in core.counted())  # From vLLM's own RAM tier.
    assert core.hits(A) == CHUNKS


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL], ids=["stalled", "killed"])
def test_a_daemon_that_fails_after_the_lookup_is_a_miss(start_core, tiny_llama, daemon, fault):
    core = start_core(tiny_llama, daemon.options | {"cache_timeout": "2s"})
    core.store(A)
    assert core.hits(A) == CHUNKS
    core.forget()
    keys, context = core.begin(A)
    wait_for(
        lambda: (
            core.step() or {core.manager.lookup(k, context).name for k in keys} == {"HIT_PENDING"}
        )
    )
    core.counted()

    daemon.interrupt(fault)
    assert core.restore(keys, context) == 0
    assert core.counted() == {"missed/unavailable": CHUNKS}
    core.compute(*core.begin(B))
    core.forget()  # It returns only once no job holds vLLM's memory.
    assert core.counted() == {"unstored/unavailable": CHUNKS}


def test_no_call_waits_for_a_stalled_daemon(start_core, tiny_llama, daemon):
    core = start_core(tiny_llama, daemon.options)
    core.store(A)
    core.forget()
    daemon.interrupt(signal.SIGSTOP)
    keys, context = core.begin(A)
    for _ in range(2):
        assert {core.manager.lookup(key, context).name for key in keys} == {"RETRY"}
        core.step()
    core.compute(*core.begin(B))
    assert core.step()

    daemon.process.send_signal(signal.SIGCONT)
    wait_for(lambda: core.hits(A) == CHUNKS)


def test_each_owner_has_its_own_chunks_until_it_is_erased(start_core, tiny_llama, daemon):
    core = start_core(tiny_llama, daemon.options)
    with daemon.client() as store:
        alice, bob = as_owner(store, "alice"), as_owner(store, "bob")
        core.store(A, alice)
        core.store(B, bob)
        assert [core.hits(A, who) for who in (alice, bob, None)] == [CHUNKS, 0, 0]

        store.erase("alice")
        assert core.hits(A, alice) == core.hits(A, as_owner(store, "alice")) == 0
        assert core.hits(B, bob) == CHUNKS


def test_an_owner_stays_within_its_quota(start_core, tiny_llama, daemon):
    core = start_core(tiny_llama, daemon.options)
    quota = CHUNKS * CHUNK_BYTES * 3 // 2
    with daemon.client() as store:
        core.store(C)
        store.flush()
        before = store.tier_stats()
        small = as_owner(store, "small", quota_bytes=quota)
        for seed in range(10, 14):
            core.store(prompt(seed), small)
            store.flush()
        for name, tier in store.tier_stats().items():
            assert 0 < tier.stored_bytes - before[name].stored_bytes <= quota, name
    assert [core.hits(prompt(13), small), core.hits(prompt(10), small)] == [CHUNKS, 0]
    assert core.hits(C) == CHUNKS


def test_a_request_begun_before_an_erasure_leaves_nothing(start_core, tiny_llama, daemon):
    core = start_core(tiny_llama, daemon.options)
    keys, context = core.begin(A)
    core.store(B)  # By its end, the first request has its token.
    with daemon.client() as store:
        store.erase()
    core.compute(keys, context)
    core.finish(context)
    core.forget()
    core.store(C)
    assert [core.hits(tokens) for tokens in (A, B, C)] == [0, 0, CHUNKS]


def test_a_made_up_token_reads_and_writes_nothing(start_core, tiny_llama, disk):
    core = start_core(tiny_llama, disk)
    core.store(A)
    for token in ["", "default", "00" * 64, "a" * 10**6, "\ud800", None, 7, ["a"], {"a": 1}]:
        core.counted()
        assert core.hits(A, {"kvkeep_token": token}) == 0
        core.store(B, {"kvkeep_token": token})
        assert core.counted() == {"missed/refused": CHUNKS, "unstored/refused": CHUNKS}
    assert core.hits(B) == 0
    assert core.hits(A, {"owner": "alice", "tenant": "alice"}) == CHUNKS


@pytest.mark.parametrize("params", ["kvkeep_token", 7, ["kvkeep_token"]])
def test_parameters_that_are_no_object_are_passed_over(start_core, tiny_llama, disk, params):
    """A client can send them through `vllm_xargs`."""
    core = start_core(tiny_llama, disk)
    core.store(A, params)
    assert core.hits(A) == CHUNKS


def test_a_read_only_tier_stores_nothing(start_core, tiny_llama, daemon):
    start_core(tiny_llama, daemon.options).store(A)
    reader = start_core(tiny_llama, daemon.options | {"access_mode": "read"})
    reader.store(B)
    assert [reader.hits(A), reader.hits(B)] == [CHUNKS, 0]


def test_what_cannot_work_stops_the_start(start_core, tiny_llama, disk, monkeypatch):
    with pytest.raises(InvalidArgumentError, match="no option 'root_dir'"):
        start_core(tiny_llama, disk | {"root_dir": "x"})
    with pytest.raises(InvalidArgumentError, match="holds none of this engine's chunks"):
        start_core(tiny_llama, disk | {"disk_cache_size": CHUNK_BYTES})
    start_core(tiny_llama, disk)
    with pytest.raises(UnavailableError, match="kvkeep store --socket"):
        start_core(tiny_llama, disk)
    for version in ("0.32.0", "0.37.0", "0.360.1", "dev"):
        monkeypatch.setattr("vllm.__version__", version)
        with pytest.raises(UnsupportedError, match=f"serves vLLM 0.36, and vLLM {version} is"):
            start_core(tiny_llama, disk)
