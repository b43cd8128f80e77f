"""Erasure, quotas and the state folder through the Python package, on a real Valkey."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

import kvkeep
from kvkeep import errors

sys.path.append(str(Path(__file__).parents[1] / "e2e"))
from valkey import Valkey

PROMPT = list(range(100))


@pytest.fixture
def valkey():
    with Valkey() as server:
        yield server


@pytest.fixture
def remote(valkey, tmp_path_factory):
    """Makes tiers that have the key and Valkey in common, and nothing else."""
    key_file = tmp_path_factory.mktemp("key") / "key"
    key_file.write_text("0123456789abcdef" * 4)
    return lambda: kvkeep.Tiers(
        remote_url=valkey.url,
        key_file=key_file,
        state_directory=tmp_path_factory.mktemp("state"),
        timeout_seconds=20,
    )


def open_cache(tiers, **options):
    layout = kvkeep.Layout([kvkeep.Layer(kv_heads=2, key_dim=32)])
    return kvkeep.PagedCache(
        layout, model_identity="toy", kv_cache_bytes="1MiB", tiers=tiers, **options
    )


def fill(cache, tenant):
    rows = np.ones((len(PROMPT), 2, 32), "f")
    with cache.allocate(PROMPT, tenant=tenant) as sequence, cache.step(sequence) as step:
        step.append(0, rows, rows)
    cache.flush()


def hits(tiers):
    with open_cache(tiers) as cache:
        return [cache.allocate(PROMPT, tenant=name).cached_tokens for name in "ab"]


def test_an_erasure_outlives_a_snapshot(valkey, remote):
    with open_cache(remote()) as cache:
        for name in "ab":
            fill(cache, name)
        valkey.call("SAVE")
        assert cache.erase("a").pending_tiers == []
    valkey.restart()
    assert hits(remote()) == [0, 96]


def test_a_pending_erasure_fails_a_flush_and_is_logged_at_the_close(valkey, remote, caplog):
    with open_cache(remote()) as cache:
        fill(cache, "a")
        valkey.kill()
        assert cache.erase("a").pending_tiers == ["remote"]
        with pytest.raises(errors.UnavailableError, match="has not finished an erasure"):
            cache.flush(0.01)
        assert cache.stats().tiers["remote"].pending_erasures > 0
    assert "an erasure is not finished in the remote cache" in caplog.text


def test_a_quota_holds_in_valkey(remote):
    with open_cache(remote(), cache_quota_bytes={"a": "13KiB"}) as cache:
        for name in "ab":
            fill(cache, name)
    assert hits(remote()) == [48, 96]


def test_the_key_moves_to_the_state_folder(tmp_path, monkeypatch):
    tiers = kvkeep.Tiers(disk_directory=tmp_path / "kv", disk_bytes="8MiB", timeout_seconds=20)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("KVKEEP_HOME", str(tmp_path / "kvkeep"))
    with monkeypatch.context() as earlier:
        earlier.delenv("XDG_STATE_HOME")
        with open_cache(tiers) as cache:
            fill(cache, "b")
    monkeypatch.delenv("KVKEEP_HOME")
    assert hits(tiers) == [0, 96]
    assert Path(os.environ["XDG_STATE_HOME"], "kvkeep/cache.key").exists()
    assert (tmp_path / "kvkeep/cache.key").is_symlink()
