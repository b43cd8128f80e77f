"""What `kvkeep pull` takes and leaves on the disk, and `kvkeep list` and `kvkeep rm`."""

import json
import re
import subprocess

import huggingface_hub
from test_pull import NAME, PROGRAM, hub, user  # noqa: F401
from tiny_checkpoint import TinyCheckpoint

from kvkeep._jobs.pull import store
from kvkeep._jobs.pull.space import format_size

# ruff: noqa: F811
WEIGHTS = "model.safetensors"


def run(user, *arguments):
    done = subprocess.run(
        [PROGRAM, *arguments], cwd=user.folder, env=user.variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def listed(user):
    """The cells of each row that are not empty."""
    return [re.split(r"\s{2,}", line.strip()) for line in run(user, "ls").splitlines()[1:]]


def large_files(user):
    files = (user.folder / ".cache").rglob("*")
    return [f for f in files if f.is_file() and not f.is_symlink() and f.stat().st_size > 20_000]


def download_as_another_program(user, file):
    cache, endpoint = user.folder / ".cache/huggingface/hub", user.variables["HF_ENDPOINT"]
    revision = huggingface_hub.HfApi(endpoint, token=False).model_info(NAME).sha
    options = {"revision": revision, "cache_dir": cache, "endpoint": endpoint, "token": False}
    return user.folder / huggingface_hub.hf_hub_download(NAME, file, **options)


def test_a_pull_says_what_it_takes_leaves_only_the_model_and_can_be_listed_and_removed(user, hub):
    hub.publish(TinyCheckpoint().save(user.folder / "source"))
    path = user.pull(NAME)
    said = re.match(r"owner/tiny: (.*) to download; about (.*) KiB will stay in ", user.progress)
    assert said[1] == format_size(len(hub.files[WEIGHTS]))
    assert 0.9 < float(said[2]) * 1024 / path.stat().st_size <= 1
    assert large_files(user) == [path]
    first, size = hub.newest(), format_size(path.stat().st_size)

    hub.files = hub.files | {"README.md": b"The weights are the same."}
    assert user.pull(NAME).samefile(path)
    assert hub.sent_bytes[WEIGHTS] == len(hub.files[WEIGHTS])
    newer, older = listed(user)
    assert [newer[0], *newer[2:4], *newer[5:]] == [f"{NAME}:Q8_0", hub.newest()[:7], size]
    assert [older[2], older[5]] == [first[:7], "superseded"]

    assert run(user, "rm", NAME) == f"Removed {NAME}:Q8_0 ({size})\n" * 2
    assert large_files(user) == []
    assert list(user.folder.glob(".cache/kvkeep/*/*/")) == []
    hub.files = {"m-Q8_0.gguf": b"GGUF newest"}  # The revision that was served is forgotten.
    assert "/m-Q8_0.gguf" in user.error(NAME, command="quality")


def test_what_the_disk_cannot_hold_is_refused_before_it_is_fetched(user, hub):
    hub.publish(TinyCheckpoint().save(user.folder / "source"))
    hub.files["m-Q4_0.gguf"] = b"GGUF"
    hub.claimed_bytes = dict.fromkeys([WEIGHTS, "m-Q4_0.gguf"], 2**50)
    assert "owner/tiny needs about 1024 TiB in " in user.error(NAME)
    assert "1024 TiB would stay" in user.error(f"{NAME}:Q4_0", command="quality")
    assert hub.sent_bytes["config.json"] > 0
    assert hub.sent_bytes[WEIGHTS] == hub.sent_bytes["m-Q4_0.gguf"] == 0


def test_an_interrupted_pull_resumes_within_a_file_and_checks_what_it_had(user, hub):
    hub.publish(TinyCheckpoint().save(user.folder / "source", shards=3))
    shards = sorted(file for file in hub.files if file.endswith(".safetensors"))
    hub.claimed_bytes[shards[2]] = len(hub.files[shards[2]]) + 1  # So its download fails.
    user.error(NAME)
    assert [(row[0], row[-1]) for row in listed(user)] == [(NAME, "unfinished")]

    (folder,) = user.folder.glob(".cache/kvkeep/downloads-v1/*/")
    (folder / shards[1]).unlink()
    (folder / f"{shards[1]}.partial").write_bytes(bytes(1000))
    (folder / f"{shards[2]}.partial").write_bytes(hub.files[shards[2]][:1000])
    hub.claimed_bytes, sizes = {}, [len(hub.files[shard]) for shard in shards]
    hub.sent_bytes.clear()
    path = user.pull(NAME)
    assert [hub.sent_bytes[shard] for shard in shards] == [0, 2 * sizes[1] - 1000, sizes[2] - 1000]
    assert large_files(user) == [path]


def test_weights_that_another_program_downloaded_are_used_and_never_deleted(user, hub):
    hub.publish(TinyCheckpoint().save(user.folder / "source", shards=2))
    theirs = download_as_another_program(user, shard := "model-00001-of-00002.safetensors")
    user.pull(NAME)
    assert hub.sent_bytes[shard] == len(hub.files[shard])
    assert f"hf cache rm model/{NAME}" in run(user, "remove", f"{NAME}:q8_0")
    assert large_files(user) == [theirs.resolve()]


def test_a_name_that_fits_no_model_or_several_removes_nothing(user, hub):
    files = ["m-Q8_0.gguf", *(f"big/m-F16-0000{part}-of-00002.gguf" for part in (1, 2))]
    hub.files = {file: b"GGUF" + file.encode() for file in files}
    small, large = user.pull(NAME), user.pull(f"{NAME}:F16")
    assert "could be several models" in user.error(NAME, command="rm")
    assert user.start(f"{NAME}:F16", "owner/typo", command="rm").wait() == 1
    (_, large_id, *_), _ = listed(user)
    run(user, "rm", large_id)
    assert small.exists() and not large.parent.exists()


def test_the_models_of_the_last_release_are_listed_and_removed(user, hub):
    """It wrote no origins, and kept GGUF files in Hugging Face's cache."""
    hub.files = {"m-Q4_0.gguf": b"GGUF"}
    ready, commit = download_as_another_program(user, "m-Q4_0.gguf"), hub.newest()
    models = user.folder / ".cache/kvkeep/models"
    store.write_text(models / f"tiny-{store.short_digest(2, commit)}/tiny-F16.gguf", "GGUF")
    store.write_text(models / f"local-{store.short_digest(2, 'files')}/local-Q8_0.gguf", "GGUF")
    store.write_text(own := models / "mine/own-Q8_0.gguf", "GGUF")
    pins = [{"model": m, "commit": commit, "files": list(hub.files)} for m in ("F16", ready.name)]
    record = store.short_digest(user.variables["HF_ENDPOINT"], NAME)
    store.write_text(
        user.folder / ".local/state/kvkeep/revisions-v1" / record,
        json.dumps({"name": NAME, "models": pins}),
    )
    names = [row[0] for row in listed(user)]
    assert names == ["local:Q8_0", f"{NAME}:F16", f"{NAME}:Q4_0"]
    run(user, "rm", *names)
    assert listed(user) == []
    assert list(models.rglob("*.gguf")) == [own] and ready.exists()


def test_a_hub_cannot_name_a_file_outside_the_folder(user, hub):
    hub.files = {"../../m-Q8_0.gguf": b"GGUF"}
    assert "not a file within it" in user.error(NAME)
