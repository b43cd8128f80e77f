"""Compares two servers that take turns, for differences smaller than the machine's drift."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

from servers import Server, concurrently
from tiering import settle

COLUMNS = ["Median ratio", "Its 95% interval"]

type Turn = tuple[float, float]  # Tokens a second, and tokens a CPU second of the server.


def _turn(server: Server, prompts: list[list[int]], reply_tokens: int) -> Turn:
    cpu_before, start = server.cpu_seconds(), time.perf_counter()
    concurrently(lambda tokens: server.complete(tokens, reply_tokens), prompts, len(prompts))
    seconds = time.perf_counter() - start
    settle(server)
    tokens = sum(len(each) + reply_tokens for each in prompts)
    return tokens / seconds, tokens / (server.cpu_seconds() - cpu_before)


def take_turns(
    servers: Sequence[Server],
    prompts_of: Callable[[int], list[list[int]]],
    reply_tokens: int,
    pairs: int,
) -> list[list[Turn]]:
    """Each server's turns. In a turn, a client for each prompt asks at once."""
    turns: list[list[Turn]] = [[] for _ in servers]
    for number in range(pairs):
        sides = list(zip(servers, turns, strict=True))
        for server, own in sides if number % 2 == 0 else reversed(sides):
            own.append(_turn(server, prompts_of(number), reply_tokens))
    return turns


def compare(turns: list[list[Turn]], figure: int = 0) -> list[object]:
    """Both medians of that figure of a Turn, and then COLUMNS, of the second to the first."""
    first, second = ([turn[figure] for turn in own] for own in turns)
    ratios = sorted(b / a for a, b in zip(first, second, strict=True))
    outside = max(0, math.floor(len(ratios) / 2 - math.sqrt(len(ratios))))
    interval = f"{ratios[outside]:.3f} to {ratios[-1 - outside]:.3f}"
    medians = map(statistics.median, (first, second))
    return [*medians, f"{statistics.median(ratios):.3f}", interval]
