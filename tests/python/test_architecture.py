"""The folders of src/ are layered as the table in docs/architecture.md says."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SRC = ROOT / "src"
# From the top down.
FOLDERS = re.findall(r"^\| `src/(\w+)` \|", (ROOT / "docs/architecture.md").read_text(), re.M)
INCLUDE = r'#include "(\w+)/'


def found_in(folder, pattern, files="*"):
    texts = (path.read_text() for path in folder.rglob(files) if path.is_file())
    return {match for text in texts for match in re.findall(pattern, text)}


def test_the_table_has_each_folder_once():
    assert sorted(FOLDERS) == sorted(path.name for path in SRC.iterdir() if path.is_dir())


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_includes_and_links_nothing_above_it(folder):
    above = FOLDERS[: FOLDERS.index(folder)]
    assert not found_in(SRC / folder, INCLUDE) & set(above)
    linked = found_in(SRC / folder, r"\bkvkeep_(\w+)", "CMakeLists.txt")
    for other in above:
        assert not linked & found_in(SRC / other, r"library\((\w+)", "CMakeLists.txt")


def test_public_headers_include_no_private_one():
    assert found_in(ROOT / "include", INCLUDE) == {"kvkeep"}


def test_one_folder_includes_llama_cpp():
    pattern = r'#include [<"](?:llama|ggml|gguf)[\w-]*\.h'
    assert [folder for folder in FOLDERS if found_in(SRC / folder, pattern)] == ["llama"]
