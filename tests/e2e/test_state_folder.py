"""The cache key and the record of erasures move from the home folder to the state folder."""

import os
import shutil
from pathlib import Path

from gate_mock import Gate
from harness import cached, tokens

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
    serve(*flags).stop()
    moved = {"cache.key", "erasures"}
    assert {entry.name for entry in Path(os.environ["XDG_STATE_HOME"]).glob("kvkeep/*")} == moved
    assert not any((home / name).exists() for name in moved)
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
        assert not (old / "cache.key").exists()
