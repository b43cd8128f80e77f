"""Exports the README's chart from a page of `kvkeep bench`, which does all the drawing."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from setting import BUILD, output_of

type Waits = Mapping[int, float]  # The p95 TTFT in seconds, by requests a second.


def _saved_run(label: str, waits: Waits) -> str:
    """A sweep as `kvkeep bench --json` saves one. What the chart does not show is left blank."""
    blank = {name: {"count": 0} for name in ("cold", "warm", "all")}
    summary = {"succeeded": 0, "failed": 0, "failures": [], "duration_s": 0, "requests_per_s": 0}
    summary |= {"usage": {}, "token_gap_ms": blank}
    steps = [
        {
            "load": {"requests": 0, "working_set": 0, "concurrency": 0, "rate": rate},
            "summary": summary | {"ttft_ms": blank | {"warm": {"count": 0, "p95": p95}}},
            "requests": [],
        }
        for rate, p95 in waits.items()
    ]
    sizes = dict.fromkeys(["prefix_tokens", "question_tokens", "output_tokens", "turns", "seed"], 0)
    run = {"format": "kvkeep-bench", "version": 1, "label": label, "sweep": "rate", "steps": steps}
    run |= {"workload": {"kind": "shared", **sizes}, "started_at": "", "url": "", "model": ""}
    return json.dumps(run | {"completions": True, "ignore_eos": True, "interrupted": False})


def export(title: str, servers: Mapping[str, Waits], scratch: Path) -> str:
    """The page's first figure, with its style sheet, as an SVG image."""
    runs = [scratch / f"load-{index}.json" for index in range(len(servers))]
    for path, label in zip(runs, servers, strict=True):
        path.write_text(_saved_run(label, servers[label]))
    output_of(BUILD / "kvkeep", "bench", "--compare", *runs, "--html", scratch / "load.html")
    page = (scratch / "load.html").read_text()
    style, figure = re.findall(r"<style>.*?</style>|<figure>.*?</figure>", page, re.S)[:2]
    # `bench` takes the waits for milliseconds, but only that word depends on their unit.
    figure = figure.replace("Warm TTFT", title, 2).replace(">ms (", ">seconds (", 1)
    # An image is XML, in which the figure's HTML and its own SVG each need their namespace.
    svg = '<svg xmlns="http://www.w3.org/2000/svg" '
    figure = figure.replace("<svg ", svg)
    return (
        f'{svg}width="640" height="450">{style}<foreignObject width="100%" height="100%">'
        f'<body xmlns="http://www.w3.org/1999/xhtml" style="padding: 0; height: 100%">{figure}'
        "</body></foreignObject></svg>\n"
    )
