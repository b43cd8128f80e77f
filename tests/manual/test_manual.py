"""Every command in the README and the user pages works, and prints what the page shows.

| Fenced block | What the test does with it |
|---|---|
| sh, console | Runs each command, and compares its result if one is shown. |
| python, then text | Runs it after the page's earlier such blocks, and compares what it adds. |
| Any with title="NAME" | Saves it as that file, which a command must then name. |
| Any other | Fails, unless it is a part of CMAKE_EXAMPLE. |

Kinds of CPU round differently, so a page shows generated text only where no token is a near tie.
"""

import contextlib
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from markdown_pages import ROOT, USER_PAGES, blocks, commands, is_shown_by, prose
from terminal import PATIENCE_S, Terminal

MOST_WORDS = 12_000

# A command's start, or a file's title, with the file that runs it and the words with which it does.
RUN_ELSEWHERE = {
    "./dev build": (".ci/run", "./dev build"),
    "./dev test": (".ci/run", "./dev test"),
    "pip install .": ("tests/package/test_wheel.py", '"pip", "install"'),
    "vllm serve": ("tests/engines/test_manual_commands.py", "vllm serve"),
    "python -m sglang.launch_server": ("tests/engines/test_manual_commands.py", "launch_server"),
    "python3 deploy/run_fleet.py": ("tests/engines/test_fleet.py", "run_fleet.py"),
    "generate.py": ("tests/package/test_install.py", "generate.py"),
    "config.toml": ("tests/clients/test_coding_agents.py", "config.toml"),
    "evaluate.sh": ("tests/clients/test_lm_eval.py", "evaluate.sh"),
    "settings.json": ("tests/clients/test_coding_agents.py", "settings.json"),
    **{
        f"with_{library}.py": ("tests/clients/test_libraries.py", f"with_{library}.py")
        for library in ("agents", "pydantic_ai", "langchain", "litellm")
    },
}
# tests/python/test_cmake_package.py builds this.
CMAKE_EXAMPLE = ROOT / "examples/engine/CMakeLists.txt"

# A server writes its metrics and its request log just after it replies, and these only read them.
READS_WHAT_LAGS = re.compile(r"curl -s \S+/metrics |jq .* requests\.jsonl$")


def name(path):
    return str(path.relative_to(ROOT))


def tracked_files():
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
    return [ROOT / name for name in names if (ROOT / name).is_file()]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """One for all pages, so that the model is hashed and calibrated once."""
    return tmp_path_factory.mktemp("home")


@pytest.fixture
def terminal(tmp_path, home):
    if not (model := os.environ.get("KVKEEP_TEST_MODEL_Q8_0")):
        pytest.skip("KVKEEP_TEST_MODEL_Q8_0 is not set")
    with contextlib.closing(Terminal(tmp_path, Path(model).absolute(), home)) as opened:
        yield opened


def run_command(terminal, command, shown, numbers_vary):
    if command.startswith("promtool") and not shutil.which("promtool"):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("promtool is not on PATH; Debian's prometheus package has it")
    deadline = time.monotonic() + (PATIENCE_S if READS_WHAT_LAGS.match(command) else 0)
    while not is_shown_by(shown or "...", printed := terminal.type(command), numbers_vary):
        assert time.monotonic() < deadline, f"$ {command}\n{printed}\nThe page shows:\n{shown}"
        time.sleep(0.1)


def run_page(terminal, page):
    program, results = "", ""
    remaining = blocks(page)
    while remaining:
        block = remaining.pop(0)
        if title := block.options.get("title"):
            is_used = any(title in later.text for later in remaining)
            assert is_used or title in RUN_ELSEWHERE, f"no command uses {title}"
            (terminal.folder / title).write_text(block.text)
        elif block.language in ("sh", "console"):
            for command, shown in commands(block):
                if not command.startswith(tuple(RUN_ELSEWHERE)):
                    run_command(terminal, command, shown, block.options.get("numbers") == "vary")
        elif block.language == "python":
            assert remaining and remaining[0].language == "text", f"no result:\n{block.text}"
            program += block.text + "print()\n"
            results += remaining.pop(0).text
        else:
            is_built = block.language == "cmake" and block.text in CMAKE_EXAMPLE.read_text()
            assert is_built, f"no test runs:\n{block.text}"
    if program:
        printed = terminal.python(program)
        assert is_shown_by(results, printed), f"{printed}\nThe page shows:\n{results}"


@pytest.mark.parametrize("page", USER_PAGES, ids=name)
def test_the_commands_print_what_the_page_shows(terminal, page):
    run_page(terminal, page)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```console\n$ echo 1\n2\n```", "The page shows"),
        ("```console numbers=vary\n$ echo 1 hit\n2 misses\n```", "The page shows"),
        ("```sh\nfalse | cat\n```", "false"),
        ("```console\necho 1\n```", "no command begins"),
        ("```python\nprint(1)\n```\n```text\n2\n```", "The page shows"),
        ("```python\nprint(1)\n```", "no result"),
        ('```json title="a.json"\n{}\n```', "no command uses"),
        ("```cpp\nint main() {}\n```", "no test runs"),
    ],
)
def test_a_wrong_or_untested_block_fails(terminal, tmp_path, text, complaint):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError, match=complaint):
        run_page(terminal, tmp_path / "page.md")


@pytest.mark.parametrize("command", RUN_ELSEWHERE)
def test_what_is_not_run_here_is_run_elsewhere(command):
    runner, words = RUN_ELSEWHERE[command]
    assert words in (ROOT / runner).read_text()
    assert any(command in page.read_text() for page in USER_PAGES)


@pytest.mark.parametrize("page", USER_PAGES, ids=name)
def test_a_page_begins_with_a_task_and_has_no_code_outside_fences(page):
    first_section = re.split(r"^## ", page.read_text(), flags=re.M)[page.name != "README.md"]
    assert "```" in first_section
    assert re.findall(r"^(?: {4}| *```|~~~).*", prose(page), re.M) == []


def test_the_user_pages_stay_short():
    assert sum(len(page.read_text().split()) for page in USER_PAGES) < MOST_WORDS


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(path, anchor):
    return path.exists() and (not anchor or anchor in anchors(path))


def test_every_relative_link_resolves():
    links = [
        (page, path, anchor)
        for page in tracked_files()
        if page.suffix == ".md"
        for path, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    ]
    assert links
    assert [
        f"{name(page)}: {path}#{anchor}"
        for page, path, anchor in links
        if not resolves(page.parent / path if path else page, anchor)
    ] == []


def test_every_page_that_a_source_names_exists():
    pointer = re.compile(r"(?<![\w.])(docs/[\w/-]+\.md)(?:#([\w-]+))?")
    pointers = [
        (file, path, anchor)
        for file in tracked_files()
        if file.suffix != ".md"
        for path, anchor in pointer.findall(file.read_text(errors="replace"))
    ]
    assert pointers
    assert [f"{name(f)}: {path}" for f, path, at in pointers if not resolves(ROOT / path, at)] == []


def test_every_page_is_in_an_index():
    for index, folder in [("README.md", "docs"), ("docs/internals/README.md", "docs/internals")]:
        listed = (ROOT / index).read_text()
        pages = {page.name for page in (ROOT / folder).glob("*.md")} - {"README.md"}
        assert [page for page in pages if f"{page})" not in listed] == []
