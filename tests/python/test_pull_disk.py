"""What `kvkeep pull` takes and leaves on the disk, and `kvkeep list` and `kvkeep rm`."""

import json
import re
import subprocess
from pathlib import Path

import huggingface_hub
import pytest
from mock_http import serving
from test_pull import NAME, PROGRAM, hub, user  # noqa: F401
from tiny_checkpoint import TinyCheckpoint

from kvkeep._jobs.pull import list_job, remove_job, resolve, store
from kvkeep._jobs.pull.space import format_size
from kvkeep.errors import ModelError

# ruff: noqa: F811
WEIGHTS, READY = "model.safetensors", "m-Q8_0.gguf"


class Jobs:
    """Does a user's commands in this process, as starting Python takes most of their time."""

    def __init__(self, folder, monkeypatch):
        self.home, self.state = folder / ".cache/kvkeep", folder / ".local/state/kvkeep"
        self.shared, self._patch = folder / ".cache/huggingface/hub", monkeypatch
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(self.shared))
        monkeypatch.setenv("HF_TOKEN", "secret")

    def use_hub(self, endpoint):
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        self._patch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
        self._patch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        self._patch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)

    def pull(self, name, *, update=True):
        return resolve.pull(name, self.home, None, state=self.state, update=update)

    def rows(self):
        return list_job._list(None, self.home, self.state)["rows"]

    def notes(self):
        return [(row[0], row[-1]) for row in self.rows()]

    def remove(self, *names):
        return "\n".join(remove_job._remove(None, self.home, self.state, names=names)["lines"])


@pytest.fixture
def jobs(user, monkeypatch):
    jobs = Jobs(user.folder, monkeypatch)
    jobs.use_hub(user.variables["HF_ENDPOINT"])
    return jobs


def run(user, *arguments):
    done = subprocess.run(
        [PROGRAM, *arguments], cwd=user.folder, env=user.variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def large_files(user):
    files = (user.folder / ".cache").rglob("*")
    return [f for f in files if f.is_file() and not f.is_symlink() and f.stat().st_size > 20_000]


def download_to_shared_cache(hub, file):
    return Path(huggingface_hub.hf_hub_download(NAME, file, revision=hub.newest()))


def test_a_pull_says_its_size_leaves_only_the_model_and_can_be_listed_and_removed(user, hub, jobs):
    hub.publish(TinyCheckpoint().save(user.folder / "source"))
    path = user.pull(NAME)
    said = re.match(r"owner/tiny: (.*) to download; about (.*) KiB will stay in ", user.progress)
    assert said[1] == format_size(len(hub.files[WEIGHTS]))
    assert 0.9 < float(said[2]) * 1024 / path.stat().st_size <= 1
    assert large_files(user) == [path]
    first, size = hub.newest(), format_size(path.stat().st_size)

    hub.files = hub.files | {"README.md": b"The weights are the same."}
    assert jobs.pull(NAME).samefile(path)
    assert hub.sent_bytes[WEIGHTS] == len(hub.files[WEIGHTS])
    _, newer, older = (re.split(r"\s{2,}", line.strip()) for line in run(user, "ls").splitlines())
    assert [newer[0], *newer[2:4]] == [f"{NAME}:Q8_0", hub.newest()[:7], size]
    assert [older[2], older[5]] == [first[:7], "superseded, shared"]

    assert run(user, "rm", NAME) == f"Removed {NAME}:Q8_0 ({size})\n" * 2
    assert large_files(user) == []
    assert list(user.folder.glob(".cache/kvkeep/*/*/")) == []
    hub.files = {READY: b"GGUF newest"}  # The revision that was served is forgotten.
    assert jobs.pull(NAME, update=False).name == READY


def test_a_file_that_revisions_share_never_changes_under_a_server(user, hub, jobs):
    parts = [f"m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    hub.files = {parts[0]: b"GGUF old", parts[1]: b"GGUF same"}
    old = jobs.pull(NAME)
    same = old.with_name(parts[1])
    before = same.stat()
    hub.files = hub.files | {parts[0]: b"GGUF new"}
    twin = jobs.pull(NAME).with_name(parts[1])
    assert twin.samefile(same) and (same.stat().st_nlink, hub.sent_bytes[parts[1]]) == (1, 9)
    assert jobs.notes() == [(f"{NAME}:Q8_0", note) for note in ("shared", "superseded, shared")]

    assert jobs.remove(str(old)).startswith("Kept 9 B of")
    assert not old.exists() and twin.stat().st_ctime_ns == before.st_ctime_ns
    jobs.remove(NAME)
    assert list(jobs.home.rglob("*.gguf")) == []


def test_what_the_disk_cannot_hold_is_refused_before_it_is_fetched(user, hub, jobs):
    hub.publish(TinyCheckpoint().save(user.folder / "source"))
    hub.files["m-Q4_0.gguf"] = b"GGUF"
    hub.claimed_bytes = dict.fromkeys([WEIGHTS, "m-Q4_0.gguf"], 2**50)
    with pytest.raises(ModelError, match="owner/tiny needs about 1024 TiB in "):
        jobs.pull(NAME)
    with pytest.raises(ModelError, match="1024 TiB would stay"):
        jobs.pull(f"{NAME}:Q4_0")
    assert hub.sent_bytes["config.json"] > 0
    assert hub.sent_bytes[WEIGHTS] == hub.sent_bytes["m-Q4_0.gguf"] == 0


def test_an_interrupted_pull_resumes_within_a_file_and_checks_what_it_had(user, hub, jobs):
    hub.publish(TinyCheckpoint().save(user.folder / "source", shards=3))
    shards = sorted(file for file in hub.files if file.endswith(".safetensors"))
    hub.claimed_bytes[shards[2]] = len(hub.files[shards[2]]) + 1
    with pytest.raises(OSError, match="size"):
        jobs.pull(NAME)
    assert jobs.notes() == [(NAME, "unfinished")]

    (folder,) = jobs.home.glob("downloads-v1/*/")
    (folder / shards[1]).unlink()
    (folder / f"{shards[1]}.partial").write_bytes(bytes(1000))
    (folder / f"{shards[2]}.partial").write_bytes(hub.files[shards[2]][:1000])
    hub.claimed_bytes, sizes = {}, [len(hub.files[shard]) for shard in shards]
    hub.sent_bytes.clear()
    path = jobs.pull(NAME)
    assert [hub.sent_bytes[shard] for shard in shards] == [0, 2 * sizes[1] - 1000, sizes[2] - 1000]
    assert large_files(user) == [path]


def test_wrong_bytes_are_fetched_once_more_and_never_kept(hub, jobs):
    hub.files, hub.damaged[READY] = {READY: b"GGUF"}, 3 * 4
    with pytest.raises(ModelError, match=f"{READY} came twice with another SHA-256"):
        jobs.pull(NAME)
    assert (hub.sent_bytes[READY], jobs.rows()) == (2 * 4, [])
    hub.files = hub.files | {"README.md": b"A later revision."}
    assert jobs.pull(NAME).read_bytes() == b"GGUF"
    assert hub.sent_bytes[READY] == 4 * 4


def test_the_token_does_not_follow_a_redirect_to_another_origin(hub, jobs):
    hub.files, at_hub, at_storage = {READY: b"GGUF"}, [], []

    def redirect(path):
        status, headers, body = hub.respond(path)
        if not path.endswith(READY):
            return status, headers, body
        return 302, headers | {"Location": storage + path}, b""

    with (
        serving(hub.respond, asked=at_storage.append) as storage,
        serving(redirect, asked=at_hub.append) as endpoint,
    ):
        jobs.use_hub(endpoint)
        assert jobs.pull(NAME).read_bytes() == b"GGUF"
    assert {headers["Authorization"] for headers in at_hub} == {"Bearer secret"}
    assert {headers["Authorization"] for headers in at_storage} == {None}


def test_weights_of_another_program_are_used_if_sound_and_never_deleted(user, hub, jobs):
    hub.publish(TinyCheckpoint().save(user.folder / "source", shards=3))
    shards = sorted(file for file in hub.files if file.endswith(".safetensors"))[:2]
    hub.damaged[shards[1]] = 1
    theirs = [download_to_shared_cache(hub, shard) for shard in shards]
    jobs.pull(NAME)
    assert [hub.sent_bytes[shard] / len(hub.files[shard]) for shard in shards] == [1, 2]
    assert f"hf cache rm model/{NAME}" in jobs.remove(f"{NAME}:q8_0")
    assert set(large_files(user)) == {file.resolve() for file in theirs}


def test_a_name_that_fits_no_model_or_several_removes_nothing(hub, jobs):
    files = [READY, *(f"big/m-F16-0000{part}-of-00002.gguf" for part in (1, 2))]
    hub.files = {file: b"GGUF" + file.encode() for file in files}
    small, large = jobs.pull(NAME), jobs.pull(f"{NAME}:F16")
    with pytest.raises(ModelError, match="could be several models"):
        jobs.remove(NAME)
    with pytest.raises(ModelError, match="no model owner/typo"):
        jobs.remove(f"{NAME}:F16", "owner/typo")
    (_, large_id, *_), _ = jobs.rows()
    jobs.remove(large_id)
    assert small.exists() and not large.parent.exists()


def pull_as_the_last_release(user, hub, jobs, file):
    """It wrote no origins or pins, kept downloads in Hugging Face's cache, and had converter 1."""
    commit, models = hub.newest(), jobs.home / "models"
    record = models / "repositories-v1" / store.short_digest(user.variables["HF_ENDPOINT"], NAME)
    store.write_text(record, json.dumps({"name": NAME, "revision": commit, "files": [*hub.files]}))
    if file == WEIGHTS:
        store.write_text(models / f"tiny-{store.short_digest(1, commit)}/tiny-Q8_0.gguf", "GGUF")
    return download_to_shared_cache(hub, file)


def test_the_models_of_the_last_release_are_listed_and_removed(user, hub, jobs):
    hub.files = {f"m-{kind}.gguf": kind.encode() for kind in ("F16", "Q4_0", "Q8_0")}
    ready = [pull_as_the_last_release(user, hub, jobs, file) for file in ("m-Q4_0.gguf", READY)]
    models = jobs.home / "models"
    store.write_text(models / f"local-{store.short_digest(1, 'files')}/local-Q8_0.gguf", "GGUF")
    store.write_text(own := models / "mine/own-Q8_0.gguf", "GGUF")
    rows = [(f"{NAME}:{kind}", "in Hugging Face's cache") for kind in ("Q4_0", "Q8_0")]
    assert jobs.notes() == [("local:Q8_0", ""), *rows]
    assert jobs.pull(f"{NAME}:Q4_0", update=False) == ready[0]  # Now it has a pin too.
    assert jobs.notes() == [("local:Q8_0", ""), *rows]

    assert f"hf cache rm model/{NAME}" in jobs.remove("local:Q8_0", f"{NAME}:Q4_0")
    assert jobs.notes() == rows[1:]
    jobs.remove(NAME)
    assert jobs.rows() == []
    assert list(models.rglob("*.gguf")) == [own] and all(map(Path.exists, ready))


def test_a_conversion_is_superseded_once_it_has_been_made_again(user, hub, jobs):
    for theta in (5, 6):
        hub.publish(source := TinyCheckpoint(rope_theta=theta).save(user.folder / "source"))
        pull_as_the_last_release(user, hub, jobs, WEIGHTS)
    assert jobs.notes() == [(f"{NAME}:Q8_0", note) for note in ("", "superseded")]
    current = [jobs.pull(NAME, update=False)]
    jobs.pull(str(source))
    current.append(jobs.pull(str(TinyCheckpoint().save(source))))
    jobs.remove(*(row[1] for row in jobs.rows() if row[-1] == "superseded"))
    assert set(jobs.home.rglob("*.gguf")) == set(current)


def test_a_hub_cannot_name_a_file_outside_the_folder(hub, jobs):
    hub.files = {f"../../{READY}": b"GGUF"}
    with pytest.raises(ModelError, match="not a file within it"):
        jobs.pull(NAME)
