from pathlib import Path

import gguf
import pytest

import kvkeep
from kvkeep._jobs.convert.checkpoint import Checkpoint

# The compiled extension, which a wheel would have beside the sources.
kvkeep.__path__.append(str(Path(__file__).parents[2] / "build/python/native"))


@pytest.fixture(autouse=True)
def own_folders(tmp_path_factory, monkeypatch):
    """Keeps a test out of the user's home and state folders."""
    for variable in ("KVKEEP_HOME", "XDG_STATE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path_factory.mktemp("home")))


class Converted:
    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        self.bytes = path.read_bytes()
        self.fields = {name: field.contents() for name, field in reader.fields.items()}
        self.types = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
        self.tensors = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}


@pytest.fixture
def convert(tmp_path_factory):
    """Converts a TinyCheckpoint, or a folder that one was saved in, and reads the result."""

    def run(source, weight_type="F32"):
        folder = tmp_path_factory.mktemp("converted")
        checkpoint = Checkpoint(source.save(folder) if hasattr(source, "save") else source)
        checkpoint.write_gguf(folder / "out.gguf", "tiny", weight_type)
        return Converted(folder / "out.gguf")

    return run
