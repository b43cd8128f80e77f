"""The settings of docs/use-with.md, which are the only ones that the clients get."""

from markdown_pages import ROOT, blocks

PORT = 8000
CONTEXT_ON_PAGE = 131072


def settings(title, model):
    page = blocks(ROOT / "docs/use-with.md")
    (text,) = (block.text for block in page if block.options.get("title") == title)
    return text.replace("my-model", model)


def defined_by(title, model):
    names = {}
    exec(settings(title, model), names)
    return names
