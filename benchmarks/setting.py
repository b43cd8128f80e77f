"""What every scenario runs on, and how it reports."""

import json
import shlex
import ssl
import subprocess
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servers import Server, running

BUILD = Path(__file__).resolve().parents[1] / "build"
TOOL_TEMPLATE = BUILD.parent / "tests/e2e/templates/hermes.jinja"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
KV_BYTES_PER_TOKEN = 23_040
CONTEXT_TOKENS = 8192
MIB = 1 << 20

type Rows = list[list[object]]


@dataclass
class Setting:
    model: Path
    threads: int
    peers: dict[str, str]  # Commands by label.
    scratch: Path
    text: Path | None = None
    trace: Path | None = None
    llama_perplexity: str | None = None
    rounds: int = 5
    chart: Path | None = None
    instruction_set: str | None = None
    kv_bytes_per_token: int = KV_BYTES_PER_TOKEN
    state_room_bytes: int = 0  # In the pool, beside its tokens.

    def instruction_flags(self) -> list[str]:
        return [f"--instruction-set={self.instruction_set}"] if self.instruction_set else []

    def kvkeep(
        self,
        pool_tokens: int,
        *flags: object,
        warm_up: bool = True,
        drafts: bool = False,
        tls: ssl.SSLContext | None = None,
    ) -> AbstractContextManager[Server]:
        """Greedy replies to random tokens repeat themselves, so drafts would flatter them."""
        command = [BUILD / "kvkeep", "serve", self.model, "--threads", self.threads]
        command += [
            "--kv-cache-memory",
            pool_tokens * self.kv_bytes_per_token + self.state_room_bytes,
        ]
        command += [] if drafts else ["--spec-tokens", 0]
        return running([*command, *self.instruction_flags(), *flags], warm_up, tls)

    def limits(self, name: str) -> dict[str, Any]:
        """What the kernels' benchmark of that name measures now, on as many threads."""
        command = [BUILD / "benchmarks/kernels_benchmark", f"--threads={self.threads}"]
        command += [f"--benchmark_filter={name}", "--benchmark_format=json"]
        report = json.loads(output_of(*command, *self.instruction_flags()))
        return dict(report["context"] | report["benchmarks"][0])

    def peer(self, label: str) -> AbstractContextManager[Server]:
        words = shlex.split(self.peers[label])
        return running([word.replace("{model}", str(self.model)) for word in words])


def output_of(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def pull(name: str) -> Path:
    return Path(output_of(BUILD / "kvkeep", "pull", name).strip())


def print_table(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """In Markdown, with numbers to three digits or whole."""

    def text(cell: object) -> str:
        if isinstance(cell, float):
            return f"{cell:,.0f}" if cell >= 100 else f"{cell:.3g}"
        return str(cell)

    lines = [[title, *columns], ["---"] * (len(columns) + 1), *rows]
    print("\n".join(f"| {' | '.join(map(text, line))} |" for line in lines), end="\n\n", flush=True)
