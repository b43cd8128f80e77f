"""The folders of src/ are layered as the table in docs/internals/architecture.md says."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SRC = ROOT / "src"
# Both from the top down.
LEVELS = ["cli", "tools", "server", "lib"]
FOLDERS = re.findall(
    r"^\| `src/([\w/]+)` \|", (ROOT / "docs/internals/architecture.md").read_text(), re.M
)
INCLUDE = r'#include "(cli|\w+/\w+)/'


def found_in(folder, pattern, files="*"):
    texts = (path.read_text() for path in folder.rglob(files) if path.is_file())
    return {match for text in texts for match in re.findall(pattern, text)}


def folders_of(root):
    levels = (root / level for level in LEVELS[1:])
    return {f"{level.name}/{p.name}" for level in levels for p in level.iterdir() if p.is_dir()}


def test_the_table_has_each_folder_once_in_the_order_of_the_levels():
    assert sorted(path.name for path in SRC.iterdir()) == sorted(LEVELS)
    assert sorted(FOLDERS) == sorted({"cli", *folders_of(SRC)})
    ranks = [LEVELS.index(folder.split("/")[0]) for folder in FOLDERS]
    assert ranks == sorted(ranks)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_includes_and_links_nothing_above_it(folder):
    place = FOLDERS.index(folder)
    assert found_in(SRC / folder, INCLUDE) <= set(FOLDERS[place:])
    linked = found_in(SRC / folder, r"\bkvkeep_(\w+)", "CMakeLists.txt")
    for other in FOLDERS[:place]:
        assert not linked & found_in(SRC / other, r"library\((\w+)", "CMakeLists.txt")


def test_no_api_includes_another():
    apis = {path.name for path in (SRC / "server/api").iterdir() if path.is_dir()}
    for api in apis:
        assert found_in(SRC / "server/api" / api, r'#include "server/api/(\w+)/') == {api}


def test_the_python_extension_needs_only_the_library():
    levels = {folder.split("/")[0] for folder in found_in(ROOT / "python/native", INCLUDE)}
    assert levels == {"lib"}


def test_the_tests_mirror_the_tree():
    assert folders_of(ROOT / "tests") <= folders_of(SRC)


def test_public_headers_include_no_private_one():
    assert found_in(ROOT / "include", r'#include "(\w+)/') == {"kvkeep"}


def test_one_folder_includes_llama_cpp():
    pattern = r'#include [<"](?:llama|ggml|gguf)[\w-]*\.h'
    assert [folder for folder in FOLDERS if found_in(SRC / folder, pattern)] == ["server/llama"]
