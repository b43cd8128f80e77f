"""What windows and budgets lose, and what sliding layers hold."""

import random
import subprocess
import sys

from servers import GREEDY_STREAM, prompt, running
from setting import BUILD, Setting, print_table

MAKE_MODELS = BUILD.parent / "tests" / "support" / "make_models.py"
CONTEXT_TOKENS = 2048
TEXTS = 10
# A bound holds up to an eighth more than it keeps. These hold at most 496 tokens.
BOUNDS: dict[str, dict[str, int]] = {
    "Full cache": {},
    "`--kv-budget 448`": {"kv_budget": 448},
    "`--kv-window 432`": {"kv_window": 432},
}
NAMES = ["Tariq", "Ingrid", "Mateo", "Yuki", "Amara", "Pavel", "Leila", "Oskar"]
THINGS = ["anchor", "biscuit", "canyon", "ferret", "harbour", "meadow", "parrot", "tulip", "zebra"]
GEMMA_WINDOW = 1024
GEMMA_LAYER_BYTES = 256  # Of one token.


def _facts(generator: random.Random) -> list[tuple[str, str]]:
    """Each is a cue and its answer, which cannot be guessed. Their order is random."""
    facts = [
        (f"The code of the {generator.choice(THINGS)} safe is", generator.randrange(10**4, 10**5)),
        (f"The flight of {generator.choice(NAMES)} has the number", generator.randrange(100, 1000)),
        ("The secret phrase of the club is", " ".join(generator.sample(THINGS, 2))),
        ("The new captain of the ship is called", generator.choice(NAMES)),
    ]
    return [(f" {cue}", f" {answer}") for cue, answer in generator.sample(facts, len(facts))]


def _plant(filler: str, facts: list[tuple[str, str]], generator: random.Random) -> str:
    """Puts one fact into each equal part of the text, after a random sentence."""
    sentences = filler.split(" .")
    for part, (cue, answer) in enumerate(facts):
        index = int((part + generator.random()) / len(facts) * (len(sentences) - 1))
        sentences[index] += f" .{cue}{answer}"
    return " .".join(sentences)


def planted(setting: Setting) -> None:
    """Facts found in 2,048 tokens of --text by a full cache, and by bounds with a quarter of it."""
    assert setting.text
    rest = setting.text.read_text(encoding="utf-8-sig")
    found = {label: [0, 0] for label in BOUNDS}  # In the first three quarters, and in the last.
    with setting.kvkeep(2 * CONTEXT_TOKENS) as server:
        for seed in range(TEXTS):
            generator = random.Random(seed)
            split = server.post("/tokenize", {"prompt": rest[:20_000], "return_token_strs": True})
            size = len("".join(split["token_strs"][: CONTEXT_TOKENS - 72]))
            facts = _facts(generator)
            text, rest = _plant(rest[:size], facts, generator), rest[size:]
            for label, bound in BOUNDS.items():
                body = bound | {"temperature": 0, "max_tokens": 8, "cache_salt": label}
                for part, (cue, answer) in enumerate(facts):
                    reply = server.post("/v1/completions", body | {"prompt": f"{text}\n{cue}"})
                    found[label][part == 3] += reply["choices"][0]["text"].startswith(answer)
    print_table(
        "Facts found",
        [f"Of {4 * TEXTS}", f"Of the {3 * TEXTS} before the last quarter"],
        [[label, sum(found[label]), found[label][0]] for label in BOUNDS],
    )


def sliding(setting: Setting) -> None:
    """Bytes held while decoding at 16 windows, by a model with Gemma 3's pattern of layers."""
    subprocess.check_call([sys.executable, MAKE_MODELS, setting.scratch])
    path = setting.scratch / "gemma3-long.gguf"
    tokens = 16 * GEMMA_WINDOW
    command = [BUILD / "kvkeep", "serve", path, "--threads", setting.threads]
    body = GREEDY_STREAM | {"prompt": prompt("sliding", tokens), "max_tokens": tokens}
    ratios = []
    with (
        running([*command, "--kv-cache-memory", "64MiB"], warm_up=False) as server,
        server.request("/v1/completions", body) as response,
    ):
        while not response.readline().startswith(b"data: "):
            pass
        generated = 0.0
        while generated < 256:
            metric = server.metrics()
            generated = metric("vllm:generation_tokens_total")
            ideal = GEMMA_LAYER_BYTES * (tokens + generated + 5 * GEMMA_WINDOW)
            ratios.append(metric("kvkeep_kv_cache_bytes", "held") / ideal)
    whole = 6 * tokens / (tokens + 5 * GEMMA_WINDOW)
    rows = [
        [f"Held, the most of {len(ratios)} scrapes", f"{max(ratios):.3f}"],
        ["Every token", f"{whole:.2f}"],
    ]
    print_table("At 16 windows", ["Bytes over the ideal"], rows)
