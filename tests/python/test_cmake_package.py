"""The library as `cmake --install` leaves it. tests/package has FetchContent."""

import re
import sys
from pathlib import Path

import example_engine
import pytest
from example_engine import ROOT, run

TOOLS = Path(sys.executable).parent


@pytest.fixture
def prefix(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(TOOLS), prepend=":")
    run("cmake", "--install", ROOT / "build", "--prefix", tmp_path / "installed")
    return (tmp_path / "installed").rename(tmp_path / "moved since")


def test_the_example_builds_against_it_and_restores_from_disk(prefix, tmp_path):
    project = example_engine.copy_to(tmp_path / "example")
    program = example_engine.build(
        project, f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_CXX_COMPILER={TOOLS / 'g++'}"
    )
    example_engine.check_two_runs(program, tmp_path / "cache")
    libraries = run("ldd", program)
    assert str(prefix) in libraries
    assert not re.search("lib(llama|ggml|boost|python)", libraries)


def test_its_headers_need_only_each_other_and_expected(prefix):
    headers = {f"kvkeep/{path.name}": path for path in (prefix / "include/kvkeep").iterdir()}
    included = {
        name
        for path in headers.values()
        for name in re.findall(r'#include ["<](.*\..*)[">]', path.read_text())
    }
    assert included - set(headers) == {"tl/expected.hpp"}
