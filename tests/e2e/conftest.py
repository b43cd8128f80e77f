import contextlib
import json
import os
import tempfile
from pathlib import Path

import gguf
import make_models
import pytest
from agent_logs import TOOL_TEMPLATE
from certificates import Authority
from harness import Daemon, Server

# The second counts for a test that unsets the first.
FOLDER_VARIABLES = "KVKEEP_HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME"


@pytest.fixture(autouse=True, scope="session")
def plain_environment(tmp_path_factory):
    """For the shared servers too: no proxy, and not the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")
        for variable in FOLDER_VARIABLES:
            patch.setenv(variable, str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(autouse=True)
def own_home(tmp_path_factory, monkeypatch):
    """A test's servers make their cache key, and record erasures, in a folder of its own."""
    for variable in FOLDER_VARIABLES:
        monkeypatch.setenv(variable, str(tmp_path_factory.mktemp("home")))


@pytest.fixture
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("key") / "cache.key"
    path.write_text("a key for tests, which is long enough to be one\n")
    return path


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"), "ours")


@pytest.fixture(scope="session")
def stranger(authority):
    """An authority that nobody is told to trust."""
    return Authority(authority.folder, "theirs")


@pytest.fixture
def two_tenants(tmp_path):
    """The flags for tenants a and b, whose keys are their names."""
    tenants = [{"name": name, "api_key": name} for name in "ab"]
    (tmp_path / "two.json").write_text(json.dumps({"tenants": tenants}))
    return "--tenants", tmp_path / "two.json"


@pytest.fixture
def serve():
    """Starts servers that last for one test."""
    with contextlib.ExitStack() as servers:
        yield lambda *flags, **options: servers.enter_context(Server(*flags, **options))


@pytest.fixture
def socket_path():
    """Short, as a socket's must be, and in a folder that other users can reach."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder) / "store.sock"


@pytest.fixture
def start_store(socket_path):
    """Starts stores that last for one test, at `socket_path` unless `socket` says otherwise."""
    with contextlib.ExitStack() as stores:

        def start(*flags, socket=socket_path, **options):
            return stores.enter_context(Daemon(socket, *flags, **options))

        yield start


@pytest.fixture
def connect(socket_path):
    """Opens clients of the store at `socket_path` that last for one test."""
    from store_client import Client  # Only these tests need the extension.

    with contextlib.ExitStack() as clients:
        yield lambda **options: clients.enter_context(Client(socket_path, **options))


@pytest.fixture(scope="session")
def server():
    """Shared between tests, so its cache and counters start in no particular state."""
    with Server() as shared:
        yield shared


@pytest.fixture(scope="session")
def tool_server():
    with Server(*TOOL_TEMPLATE) as shared:
        yield shared


@pytest.fixture(scope="session")
def cold():
    with Server("--no-enable-prefix-caching") as shared:
        yield shared


@pytest.fixture(scope="session")
def real_server():
    model = os.environ.get("KVKEEP_TEST_MODEL_Q8_0")
    if not model:
        pytest.skip("KVKEEP_TEST_MODEL_Q8_0 is not set")
    with Server("--kv-cache-memory", "64MiB", model=Path(model).absolute()) as shared:
        yield shared


def write_model(folders, builder, **shape):
    path = folders.mktemp("model") / "model.gguf"
    model = builder(path, "llama")
    make_models.dense(model, **shape)
    model.write()
    return path


@pytest.fixture(scope="session")
def endless_model(tmp_path_factory):
    """Has no chat template, and a context so long that no reply reaches its end during a test."""

    class Builder(make_models.Builder):
        def tokenizer(self):
            super().tokenizer()
            del self.writer.kv_data[0][gguf.Keys.Tokenizer.CHAT_TEMPLATE]

    return write_model(tmp_path_factory, Builder, context=1 << 20)


@pytest.fixture(scope="session")
def sentencepiece_model(tmp_path_factory):
    """Its tokenizer adds BOS (token 1), and so does its template. Many tokens begin a word."""

    class Builder(make_models.Builder):
        def tokenizer(self):
            self.sentencepiece()
            self.writer.add_chat_template(
                "{% if messages[-1].role != 'user' %}{{ raise_exception('A user speaks last') }}"
                "{% endif %}{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
            )

    return write_model(tmp_path_factory, Builder)
