"""Reads the project's Markdown: its fenced blocks, and the commands and results in them."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
USER_PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\S*)([^\n]*)\n(.*?)^```$", re.M | re.S)
NUMBER = r"[-+]?\d[\d,]*(?:\.\d+)?"


@dataclass
class Block:
    language: str
    options: dict[str, str]  # From the fence, such as title="tenants.json" or numbers=vary.
    text: str


def blocks(page):
    return [
        Block(language, dict(re.findall(r'(\w+)="?([^"\s]+)', options)), text)
        for language, options, text in FENCE.findall(page.read_text())
    ]


def prose(page):
    return FENCE.sub("", page.read_text())


def commands(block):
    """Each command with the result that is shown for it, which is "" if none is.

    In `sh` every line is typed. In `console` a command follows `$ `, and the lines after it are
    its result. Either way, a command goes on over the indented lines that follow it.
    """
    prompt = r"\$ " if block.language == "console" else ""
    pattern = rf"^{prompt}(\S.*\n(?: .*\n)*)((?:(?!{prompt}).*\n)*)"
    assert re.fullmatch(f"(?:{pattern})+", block.text, re.M), f"no command begins:\n{block.text}"
    return [(typed.strip(), shown) for typed, shown in re.findall(pattern, block.text, re.M)]


def is_shown_by(shown, printed, numbers_vary=False):
    """Whether `printed` is what the page shows.

    `...` stands for any text. The amount of white space is free, since columns move with their
    numbers. With `numbers_vary`, a number stands for any number.
    """

    def pattern(piece):
        parts = re.split(NUMBER, piece) if numbers_vary else [piece]
        return NUMBER.join(map(re.escape, parts))

    pieces = " ".join(shown.split()).split("...")
    whole = ".*".join(pattern(piece.strip()) for piece in pieces)
    return re.fullmatch(whole, " ".join(printed.split())) is not None
