"""The package as pip has installed it, and installing from a git URL, all outside the checkout."""

import re
import shutil
import sys
from pathlib import Path

import example_engine
import pytest
from example_engine import ROOT, run

FETCHING_PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(fetching LANGUAGES CXX)
include(FetchContent)
FetchContent_Declare(kvkeep GIT_REPOSITORY {url} GIT_TAG main OVERRIDE_FIND_PACKAGE)
add_subdirectory(example)
"""


def manual_example(title="engine.py"):
    page = (ROOT / "docs/library.md").read_text()
    return re.search(rf'```python title="{title}"\n(.*?)```', page, re.DOTALL)[1]


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    """Of a repository with the working tree as it is, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), names.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-b", "main"], ["add", "."], [*author, "commit", "-m", "Test"]):
        run("git", *command, cwd=folder)
    return folder.as_uri()


def check_manual_example(python, folder):
    printed = [run(python, "-c", manual_example(), cwd=folder) for _ in range(2)]
    assert printed == ["0 tokens were cached\n", "96 tokens were cached\n"]


def test_the_installed_package_runs_the_manuals_example(tmp_path):
    found = Path(run(sys.executable, "-c", "import kvkeep; print(*kvkeep.__path__)").strip())
    assert found.parent.name == "site-packages"
    assert not (found / "_jobs").exists()
    check_manual_example(sys.executable, tmp_path)


def test_the_manuals_transformers_example_names_paris(tmp_path):
    assert "Paris" in run(sys.executable, "-c", manual_example("generate.py"), cwd=tmp_path)


@pytest.mark.slow
def test_a_wheel_from_a_git_url_runs_the_manuals_example(git_url, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    run(python, "-m", "pip", "wheel", f"git+{git_url}", cwd=tmp_path)
    run(python, "-m", "pip", "install", "numpy", *tmp_path.glob("kvkeep-*.whl"))
    check_manual_example(python, tmp_path)


@pytest.mark.slow
def test_fetch_content_builds_the_example(git_url, tmp_path):
    example_engine.copy_to(tmp_path / "example")
    (tmp_path / "CMakeLists.txt").write_text(FETCHING_PROJECT.format(url=git_url))
    example_engine.check_two_runs(example_engine.build(tmp_path), tmp_path / "cache")


def test_a_type_checker_sees_the_installed_package(tmp_path):
    mistake = "cache.allocate([1], tenant=1)  # type: ignore[arg-type]\n"
    (tmp_path / "engine.py").write_text(manual_example() + mistake)
    run(sys.executable, "-m", "mypy", "--strict", "engine.py", cwd=tmp_path)
