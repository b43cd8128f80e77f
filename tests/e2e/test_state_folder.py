"""The cache key and the record of erasures move from the home folder to the state folder."""

import os
import shutil
from pathlib import Path

from gate_mock import Gate
from harness import cached, tier, tokens

PROMPT = tokens(1, 1001)


def test_a_server_keeps_its_blocks_and_erasures_when_the_home_folder_is_deleted(
    serve, two_tenants, tmp_path, monkeypatch
):
    home = Path(os.environ["XDG_CACHE_HOME"], "kvkeep")
    disk = tmp_path / "disk"
    flags = *two_tenants, "--disk-cache", disk, "--disk-cache-size", "8MiB", "--cache-timeout", "1m"
    server = serve(*flags, home=home)
    for name in "ab":
        server.as_caller(name).complete(PROMPT, 1)
    server.wait_until_written()
    shutil.copytree(disk, tmp_path / "backup")
    assert server.as_caller("a").erase()[0] == 200
    server.stop()

    monkeypatch.delenv("KVKEEP_HOME")
    server = serve(*flags, "--cache-key-file", home / "cache.key")
    server.stop()
    for name in ("cache.key", "erasures"):
        moved = Path(os.environ["XDG_STATE_HOME"], "kvkeep", name)
        assert (home / name).readlink() == moved
        assert f"Moved {home / name} to {moved}" in server.log()
    shutil.rmtree(home)
    shutil.rmtree(disk)
    (tmp_path / "backup").rename(disk)
    server = serve(*flags)
    assert [cached(server.as_caller(name).complete(PROMPT, 1)) for name in "ab"] == [0, 992]


def test_a_gate_keeps_its_key(server, key_file, monkeypatch):
    monkeypatch.delenv("KVKEEP_HOME")
    old, new = (Path(os.environ[f"XDG_{kind}_HOME"], "kvkeep") for kind in ("CACHE", "STATE"))
    old.mkdir()
    shutil.copy(key_file, old)
    with Gate(server.url):
        assert (new / "cache.key").read_text() == key_file.read_text()
        assert (old / "cache.key").is_symlink()


def test_a_reset_empties_a_disk_of_a_lost_key(serve, tmp_path):
    flags = "--disk-cache", tmp_path / "disk", "--disk-cache-size", "8MiB", "--cache-timeout", "1m"
    server = serve(*flags, home=tmp_path / "lost")
    server.complete(PROMPT, 1)
    server.wait_until_written()
    server.stop()
    server = serve(*flags)
    assert server.metrics()[tier("bytes", "disk")] > 0
    assert server.post("/reset_prefix_cache?reset_external=true")["success"]
    server.stop()
    server = serve(*flags, home=tmp_path / "lost")
    assert server.metrics()[tier("bytes", "disk")] == 0
    assert cached(server.complete(PROMPT, 1)) == 0
