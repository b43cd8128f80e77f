"""An agent's long static prefix: what warming it saves, and what is left to do on a hit."""

import shutil
import statistics
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf

from servers import Server, percentile
from setting import BUILD, CONTEXT_TOKENS, TOOL_TEMPLATE, Setting, print_table

QUESTION_TOKENS = 180
DOCS = BUILD.parent / "docs"
Body = dict[str, Any]


def _timed(server: Server, path: str, body: Body) -> tuple[float, Body]:
    start = time.perf_counter()
    reply = server.post(path, body)
    return time.perf_counter() - start, reply


def _text(server: Server, skipped_characters: int, tokens: int) -> str:
    """So many tokens of this project's manual."""
    manual = "".join(path.read_text() for path in sorted(DOCS.rglob("*.md")))
    text = manual[skipped_characters:][: 6 * tokens]
    reply = server.post("/tokenize", {"prompt": text, "return_token_strs": True})
    return "".join(reply["token_strs"][:tokens])


def _ask(server: Server, static: Body, number: int) -> Body:
    question = {"role": "user", "content": _text(server, 60_000 + 1000 * number, QUESTION_TOKENS)}
    return static | {"messages": [*static["messages"], question], "max_tokens": 1}


def warm(setting: Setting) -> None:
    """6,000 static tokens and a 180-token question, cold and after /v1/cache/warm."""

    def ttft(body: Body) -> tuple[float, int, int]:
        seconds, reply = _timed(server, "/v1/chat/completions", body)
        usage = reply["usage"]
        return seconds, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]

    with setting.kvkeep(CONTEXT_TOKENS) as server:
        static = {"messages": [{"role": "system", "content": _text(server, 0, 6000)}]}
        cold = ttft(_ask(server, static, 0) | {"cache_salt": "cold"})
        warming_seconds, warmed = _timed(server, "/v1/cache/warm", static)
        runs = sorted(ttft(_ask(server, static, number)) for number in range(5))
    rows: list[list[object]] = [
        ["Cold", *cold, 1],
        ["The call that warms", warming_seconds, warmed["prompt_tokens"], 0, ""],
        ["Warm, the median of 5", *runs[2], cold[0] / runs[2][0]],
        ["Warm, the slowest", *runs[-1], cold[0] / runs[-1][0]],
    ]
    print_table("TTFT", ["Seconds", "Prompt tokens", "Cached", "Cold over this"], rows)


def _tool(number: int, description: str) -> Body:
    properties = {name: {"type": "string"} for name in ("query", "path", f"option_{number}")}
    parameters = {"type": "object", "properties": properties, "required": ["query"]}
    function = {"name": f"tool_{number}", "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def prepare(setting: Setting) -> None:
    """The round trip of /v1/cache/explain, which renders, tokenises and hashes 12,000 tokens."""
    context = 2 * CONTEXT_TOKENS
    # Nothing is computed, so a copy of the model may claim a context that takes the prompt.
    model = Path(shutil.copyfile(setting.model, setting.scratch / "long.gguf"))
    length = gguf.GGUFReader(model, "r+").fields["llama.context_length"]
    length.parts[length.data[0]][0] = context
    rows: list[list[object]] = []
    with replace(setting, model=model).kvkeep(context, "--chat-template", TOOL_TEMPLATE) as server:
        static = {
            "messages": [{"role": "system", "content": _text(server, 0, 6000)}],
            "tools": [_tool(n, _text(server, 30_000 + 400 * n, 60)) for n in range(47)],
        }
        bodies = [_ask(server, static, number) for number in range(40)]
        for label, salt in [("The same static text", "same"), ("No word seen before", "")]:
            replies = [
                _timed(server, "/v1/cache/explain", body | {"cache_salt": salt or str(number)})
                for number, body in enumerate(bodies)
            ]
            times = [1000 * seconds for seconds, _ in replies]
            tokens = replies[0][1]["prompt_tokens"]
            rows.append([label, tokens, statistics.median(times), percentile(times, 0.95)])
    print_table("Preparing a prompt", ["Tokens", "p50, ms", "p95, ms"], rows)
