"""`kvkeep pull`, on folders and against a local mock of the hub."""

import hashlib
import json
import os
import re
import resource
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import gguf
import pytest
from filelock import FileLock
from mock_http import serving
from tiny_checkpoint import TinyCheckpoint

from kvkeep._jobs.pull import store

PROGRAM = os.environ.get("KVKEEP_TEST_PROGRAM", Path(__file__).parents[2] / "build" / "kvkeep")
NAME = "owner/tiny"


class Hub:
    """Has one repository, whose newest revision follows from its files."""

    def __init__(self):
        self.files = {}
        self.revisions = {}
        self.downloads = []
        self.questions = 0
        self.is_gated = False
        self.claimed_bytes = {}  # By file, if not its true size.
        self.sent_bytes = Counter()  # By file.
        self.damaged = Counter()  # By file: how many of its first bytes sent are wrong.

    def publish(self, folder):
        paths = [path for path in folder.rglob("*") if path.is_file()]
        self.files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}

    def newest(self):
        revision = hashlib.sha1(repr(self.files).encode()).hexdigest()
        self.revisions[revision] = self.files
        return revision

    def respond(self, path):
        if path == f"/api/models/{NAME}":
            self.questions += 1
            siblings = [{"rfilename": file} for file in self.files]
            info = {"id": NAME, "sha": self.newest(), "siblings": siblings}
            return 200, {}, json.dumps(info).encode()
        if not path.startswith(f"/{NAME}/resolve/"):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        revision, _, file = path.removeprefix(f"/{NAME}/resolve/").partition("/")
        if self.is_gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if revision not in self.revisions:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        self.downloads.append(file)
        content = self.revisions[revision][file]
        etag = hashlib.sha256(content).hexdigest()
        size = self.claimed_bytes.get(file, len(content))
        if self.sent_bytes[file] < self.damaged[file]:
            content = bytes(len(content))
        return 200, {"X-Repo-Commit": revision, "ETag": f'"{etag}"', "X-Linked-Size": size}, content

    def sent(self, path, size_bytes):
        self.sent_bytes[path.rpartition("/")[2]] += size_bytes


class User:
    """Runs the program in an empty folder, with an empty home."""

    def __init__(self, folder, endpoint):
        self.folder = folder
        self.variables = {"HOME": folder, "HF_ENDPOINT": endpoint, "PATH": os.environ["PATH"]}

    def start(self, name, *flags, command="pull", **options):
        return subprocess.Popen(
            [PROGRAM, command, name, *flags],
            cwd=self.folder,
            env=self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )

    def pull(self, name):
        return self.finish(self.start(name))

    def served(self, name):
        """The file that a server loads."""
        with self.start(name, "--port", "0", command="serve") as process:
            found = (re.search(r"Model: (.*\.gguf), ", line) for line in process.stderr)
            try:
                return Path(next(filter(None, found))[1])
            finally:
                process.kill()

    def finish(self, process):
        output, self.progress = process.communicate(timeout=120)
        assert process.returncode == 0, self.progress
        return Path(output.removesuffix("\n"))

    def error(self, name, **options):
        process = self.start(name, **options)
        output, errors = process.communicate(timeout=120)
        assert (process.returncode, output) == (1, "")
        assert "Traceback" not in errors
        return errors.splitlines()[-1]

    def kept(self):
        """Whole and partial conversions."""
        files = (self.folder / ".cache" / "kvkeep").glob("models/*/*.gguf*")
        return [file for file in files if file.suffix not in (".lock", ".origin-v1")]


@pytest.fixture
def hub():
    return Hub()


@pytest.fixture
def user(tmp_path, hub):
    with serving(hub.respond, hub.sent) as endpoint:
        yield User(tmp_path, endpoint)


def test_a_gguf_file_needs_no_python(user):
    user.variables["KVKEEP_PYTHON"] = "/nowhere"
    (user.folder / "a:b.bin").write_bytes(b"GGUF")
    (user.folder / "page.gguf").write_bytes(b"<html>")
    assert user.pull("a:b.bin").samefile(user.folder / "a:b.bin")
    assert "page.gguf is not a GGUF file" in user.error("page.gguf")
    assert "models/typo.gguf: No such file" in user.error("models/typo.gguf")
    assert "set KVKEEP_PYTHON" in user.error(NAME)


def test_a_gguf_repository_gives_every_part_of_the_type_and_nothing_else(user, hub):
    parts = [f"Q4_K_M/m-Q4_K_M-0000{part}-of-00002.gguf" for part in (1, 2)]
    hub.files = {file: b"GGUF" + file.encode() for file in [*parts, "m-Q8_0.gguf"]}
    path = user.pull(f"{NAME}:q4_k_m")
    assert path.read_bytes() == hub.files[parts[0]]
    assert (path.parents[1] / parts[1]).read_bytes() == hub.files[parts[1]]
    assert set(hub.downloads) == set(parts)
    assert "no Q4_K; it has Q4_K_M, Q8_0" in user.error(f"{NAME}:Q4_K")


def test_a_plan_fetches_only_the_config_and_of_the_revision_that_is_served(tmp_path, user, hub):
    hub.publish(TinyCheckpoint().save(tmp_path / "model"))

    def plan(name):
        command = [PROGRAM, "plan", name, "--json"]
        return json.loads(subprocess.check_output(command, env=user.variables))["bytes_per_token"]

    assert plan(NAME) == plan(tmp_path / "model")
    assert set(hub.downloads) == {"config.json"}

    user.pull(f"{NAME}:F16")
    hub.publish(TinyCheckpoint(head_dim=32).save(tmp_path / "newer"))
    assert plan(NAME) == plan(tmp_path / "model") != plan(tmp_path / "newer")


def test_a_checkpoint_is_converted_once_a_revision_and_outlasts_the_hub(tmp_path, hub):
    hub.publish(TinyCheckpoint().save(tmp_path / "first", shards=2))
    with serving(hub.respond) as endpoint:
        user = User(tmp_path, endpoint)
        first = user.pull(NAME)
        assert first.name == "tiny-Q8_0.gguf"
        assert "Converting" in user.progress
        assert (user.pull(NAME), user.progress) == (first, "")
        hub.publish(TinyCheckpoint(rope_theta=5).save(tmp_path / "second"))
        second = user.pull(NAME)
        assert second.read_bytes() != first.read_bytes()
    assert user.pull(NAME) == second
    assert "Using the kept copy" in user.progress
    assert f"cannot get owner/other from {endpoint}" in user.error("owner/other")


def test_an_unsupported_checkpoint_is_refused_before_its_weights_are_fetched(user, hub):
    hub.publish(TinyCheckpoint("bloom").save(user.folder / "source"))
    assert "'bloom'" in user.error(NAME)
    assert "config.json" in hub.downloads
    assert "model.safetensors" not in hub.downloads


def test_mistakes_get_one_line_that_names_the_cause(user, hub):
    hub.files, hub.is_gated = {"m.gguf": b"GGUF"}, True
    assert "owner/tiny is gated" in user.error(NAME)
    assert "owner/typo is neither a path here nor a repository" in user.error("owner/typo")
    assert "./typo is not a file, a folder, or a hub name" in user.error("./typo")
    assert "has neither a GGUF model nor config.json" in user.error(".")
    TinyCheckpoint().save(user.folder / "tiny")
    assert "cannot become Q9; choose from F32" in user.error("tiny:Q9")


def test_a_folder_is_converted_again_only_when_its_content_changes(user):
    model = TinyCheckpoint()
    model.save(user.folder / "tiny")
    first = user.pull("tiny:f16")
    model.save(user.folder / "tiny")
    assert (user.pull("./tiny/:F16"), user.progress) == (first, "")
    model.tensors["model.norm.weight"][0] += 1
    model.save(user.folder / "tiny")
    assert user.pull("tiny:F16").read_bytes() != first.read_bytes()


def test_other_types_go_through_the_quantiser(user):
    TinyCheckpoint().save(user.folder / "tiny")
    path = user.pull("tiny:q4_k_m")
    file_type = gguf.GGUFReader(path).fields["general.file_type"].contents()
    assert file_type == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert user.kept() == [path]


def test_no_room_leaves_nothing_behind(user):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    TinyCheckpoint().save(user.folder / "tiny")
    assert "cannot store tiny: File too large" in user.error("tiny", preexec_fn=limit_file_size)
    assert user.kept() == []
    assert [user.pull("tiny")] == user.kept()


def test_pulls_take_turns_and_survive_one_that_was_killed(user):
    TinyCheckpoint().save(user.folder / "tiny")
    path = user.pull("tiny")
    whole = path.read_bytes()
    path.rename(f"{path}.partial")
    with FileLock(f"{path}.lock"):
        victim, *others = (user.start("tiny") for _ in range(3))
        for process in (victim, *others):
            assert "Waiting for another process" in process.stderr.readline()
        victim.kill()
        # This returns once its Python child, which shares the pipe, has ended too.
        assert victim.communicate(timeout=120) == ("", "")
    conversions = 0
    for process in others:
        assert user.finish(process) == path
        conversions += "Converting" in user.progress
    assert conversions == 1
    assert (user.kept(), path.read_bytes()) == ([path], whole)


def test_an_adapter_beside_the_weights_is_not_passed_over(user):
    model = TinyCheckpoint()
    model.files["adapter_config.json"] = {"peft_type": "LORA"}
    model.save(user.folder / "tiny")
    assert "has an adapter (adapter_config.json)" in user.error("tiny")


def test_only_the_files_that_transformers_reads_are_fetched(user, hub):
    source = TinyCheckpoint().save(user.folder / "source", shards=2)
    TinyCheckpoint().save(source)
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    hub.publish(source)
    user.pull(NAME)
    assert {"additional_chat_templates/tool_use.jinja", "model.safetensors"} < set(hub.downloads)
    assert not any("-of-" in file for file in hub.downloads)


def test_a_restart_serves_the_same_revision_until_a_pull(user, hub):
    hub.publish(TinyCheckpoint().save(user.folder / "first"))
    first = user.served(NAME)
    content = first.read_bytes()
    hub.publish(TinyCheckpoint(rope_theta=5).save(user.folder / "second"))
    assert user.served(f"{NAME}:q8_0") == first
    shutil.rmtree(user.folder / ".cache")
    assert user.served(NAME).read_bytes() == content
    assert hub.questions == 1
    second = user.pull(f"{NAME}:Q8_0")
    assert second.read_bytes() != content
    assert user.served(NAME) == second


def test_each_model_of_a_gguf_repository_keeps_its_own_revision(user, hub):
    def publish(number, *types):
        hub.files = {f"m-{kind}.gguf": f"GGUF {kind} {number}".encode() for kind in types}

    def used(name):
        """The file is no model, and the error names it."""
        return Path(re.search(r"/\S+\.gguf", user.error(name, command="quality"))[0]).read_text()

    publish(1, "Q4_K_M")
    assert used(NAME) == "GGUF Q4_K_M 1"
    publish(2, "Q4_K_M", "Q8_0")
    assert used(f"{NAME}:Q8_0") == "GGUF Q8_0 2"
    assert used(NAME) == "GGUF Q4_K_M 1"
    publish(3, "Q4_K_M", "Q8_0")
    user.pull(f"{NAME}:m-Q4_K_M.gguf")
    assert [used(f"{NAME}:Q8_0"), used(f"{NAME}:Q4_K_M")] == ["GGUF Q8_0 2", "GGUF Q4_K_M 3"]

    hub.revisions.clear()
    shutil.rmtree(user.folder / ".cache")
    assert "`kvkeep pull` moves to the newest" in user.error(NAME, command="quality")
    (record,) = user.folder.glob(".local/state/kvkeep/revisions-v1/" + "?" * 24)
    record.write_text("{")
    assert f"{record}, which says what revision" in user.error(NAME)


def test_only_the_cache_folder_needs_to_be_writable(user, hub):
    hub.files = {"m-Q8_0.gguf": b"GGUF"}
    user.variables |= {"HOME": "/dev/null", "XDG_CACHE_HOME": user.folder / "cache"}
    first = user.pull(NAME)
    assert first.read_bytes() == b"GGUF"
    assert list(user.folder.glob("cache/kvkeep/revisions-v1/*"))


def test_an_upgrade_keeps_the_revision_and_converts_it_again(user, hub):
    model = TinyCheckpoint()
    model.files["generation_config.json"] = {"top_k": 1}
    hub.publish(model.save(user.folder / "first"))
    revision, models = hub.newest(), user.folder / ".cache" / "kvkeep" / "models"
    record = models / "repositories-v1" / store.short_digest(user.variables["HF_ENDPOINT"], NAME)
    older = models / f"tiny-{store.short_digest(1, revision)}" / "tiny-Q8_0.gguf"
    store.write_text(record, json.dumps({"revision": revision, "files": list(hub.files)}))
    store.write_text(older, "GGUF")
    hub.publish(TinyCheckpoint().save(user.folder / "second"))

    user.variables["HF_HUB_OFFLINE"] = "1"  # And the checkpoint is no longer here.
    assert user.pull(NAME) == older
    assert "Using the conversion of an older kvkeep" in user.progress
    del user.variables["HF_HUB_OFFLINE"]
    assert gguf.GGUFReader(user.served(NAME)).fields["general.sampling.top_k"].contents() == 1
