"""The Store as Python sees it. tests/lib/host has its behaviour under faults."""

import gc
import mmap
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import kvkeep
from kvkeep import Outcome, Store, Tiers
from kvkeep.errors import InvalidArgumentError, UnavailableError

SIZE = 64 << 10


@pytest.fixture
def tiers(tmp_path):
    return Tiers(disk_directory=tmp_path / "cache", disk_bytes="16MiB", timeout_seconds=60)


def test_any_contiguous_buffer_is_written_and_read_in_place(tiers):
    values = [os.urandom(SIZE), np.arange(SIZE // 4, dtype=np.float32).reshape(4, -1)]
    with Store(tiers) as store:
        assert all(store.write(["é", b"\xff"], values, owner="ann", namespace="m").result())
    with Store(tiers) as store, mmap.mmap(-1, 2 * SIZE) as memory:
        with memoryview(memory)[SIZE:] as half:
            buffers = [half, np.zeros(SIZE, np.uint8), bytearray(SIZE)]
            read = store.read(["é".encode(), b"\xff", "c"], buffers, owner="ann", namespace=b"m")
            assert read.result() == [Outcome.OK, Outcome.OK, Outcome.ABSENT]
        assert [bool(outcome) for outcome in read.result()] == [True, True, False]
        assert memory[SIZE:] == values[0] and buffers[1].tobytes() == values[1].tobytes()
        assert read.done() and read.seconds > 0
        assert store.stats().reads[Outcome.OK] == store.tier_stats()["disk"].hit_blocks == 2
        assert not any(store.lookup(["é"], namespace="m").result())
        assert store.renew(["é", "c"], owner="ann", namespace="m").result() == [Outcome.OK] * 2
        assert store.tier_stats()["disk"].declined_blocks == 0


def test_a_write_that_is_forgotten_keeps_its_value_and_ends_before_the_close(tiers):
    keys = [str(number) for number in range(100)]
    with Store(tiers) as store:
        for key in keys:
            store.write([key], [key.encode().ljust(SIZE)])
        gc.collect()
    buffers = [bytearray(SIZE) for _ in keys]
    with Store(tiers) as store:
        assert all(store.read(keys, buffers).result())
    assert [buffer.strip().decode() for buffer in buffers] == keys


def test_a_look_up_that_is_forgotten_goes_on(tiers):
    keys = [str(number) for number in range(20000)]
    with Store(tiers) as store:
        store.lookup(keys)
        while not sum(store.stats().lookups.values()):
            time.sleep(0.01)
        assert store.stats().lookups[Outcome.CANCELLED] == 0


def test_a_token_has_its_quota_and_ends_with_an_erasure(tiers):
    with Store(tiers) as store:
        token = store.issue_token("ann", quota_bytes="64KiB").text
        written = store.write(["a", "b"], [bytes(SIZE)] * 2, token=token).result()
        assert written == [Outcome.OK, Outcome.REFUSED]
        assert store.lookup(["a"], owner="ann").result() == [Outcome.OK]
        assert store.erase("ann").erased_tiers == ["disk"]
        assert store.lookup(["a"], token=token).result() == [Outcome.REFUSED]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda store: store.lookup("key"), "not one key"),
        (lambda store: store.lookup([1]), "a key must be bytes or a string"),
        (lambda store: store.lookup(["k"], owner=None), "owner must be a string"),
        (lambda store: store.read(["k"], [bytes(8)]), "writable"),
        (lambda store: store.write(["k"], [np.zeros(8)[::2]]), "contiguous"),
        (lambda store: store.write(["k"], []), "1 keys and 0 buffers"),
        (lambda _: Store(Tiers()), "needs a RAM, disk or remote cache"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with (
        Store(Tiers(ram_bytes="1MiB")) as store,
        pytest.raises(InvalidArgumentError, match=message),
    ):
        call(store)


def test_an_absent_daemon_is_a_logged_miss_and_a_closed_store_an_error(tmp_path, caplog):
    with Store(Tiers(store_socket=tmp_path / "socket")) as store:
        assert store.lookup(["k"]).result() == [Outcome.UNAVAILABLE]
        with pytest.raises(UnavailableError, match="cannot connect"):
            store.flush()
    assert str(tmp_path / "socket") in caplog.text
    with pytest.raises(UnavailableError, match="closed"):
        store.lookup(["k"])


def test_a_forked_child_is_told_to_open_its_own_and_can_exit():
    program = f"""
import os, sys, kvkeep
kvkeep.__path__[:] = {list(kvkeep.__path__)}
store = kvkeep.Store(kvkeep.Tiers(ram_bytes="1MiB"))
store.write(["k"], [b"v"]).result()
if os.fork() == 0:
    try:
        store.lookup(["k"])
    except kvkeep.errors.UnavailableError as error:
        print(error)
    sys.exit()
print(os.wait()[1], store.lookup(["k"]).result()[0].name)
"""
    environment = os.environ | {"PYTHONPATH": str(Path(kvkeep.__file__).parents[1])}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=60
    )
    assert done.stdout.splitlines() == [
        "a store's threads do not survive a fork: open another",
        "0 OK",
    ]
