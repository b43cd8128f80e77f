"""What kvkeep.transformers pays to notice that a model has changed, beside a decoded token.

Run it with a Python that has kvkeep[transformers]. See docs/library.md.
"""

import statistics
import timeit
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from kvkeep.transformers.snapshot import Snapshot

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def report(label: str, call: Callable[[], object]) -> None:
    seconds = timeit.repeat(call, number=1, repeat=21)
    print(
        f"{label}: {1000 * statistics.median(seconds):.1f} ms (at least {1000 * min(seconds):.1f})"
    )


def measure(model: PreTrainedModel) -> None:
    token = torch.tensor([[100]])
    report("  a pass over one token", lambda: model(token, use_cache=False))
    report("  describing the modules", lambda: Snapshot(model))
    report("  reading the weights", Snapshot(model).digest)


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    with torch.no_grad():
        print(NAME)
        measure(model)


if __name__ == "__main__":
    main()
