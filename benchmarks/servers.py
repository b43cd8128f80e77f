"""Starts an OpenAI-compatible server on loopback, and times requests to it."""

import contextlib
import http.client
import itertools
import json
import math
import random
import re
import signal
import socket
import ssl
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
PATIENCE_S = 900
GREEDY_STREAM: dict[str, object] = {
    "temperature": 0,
    "ignore_eos": True,
    "stream": True,
    "stream_options": {"include_usage": True},
}


def prompt(seed: str, count: int) -> list[int]:
    """Token ids that every vocabulary has. One seed always begins the same way."""
    generator = random.Random(seed)
    return [generator.randrange(300, 1000) for _ in range(count)]


def percentile(values: Iterable[float], share: float) -> float:
    """By nearest rank."""
    ordered = sorted(values)
    return ordered[math.ceil(share * len(ordered)) - 1]


def concurrently[T, R](function: Callable[[T], R], items: Sequence[T], clients: int) -> list[R]:
    with ThreadPoolExecutor(clients) as threads:
        return list(threads.map(function, items))


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


@dataclass
class Reply:
    token_times: list[float] = field(default_factory=list)  # Seconds since the request was sent.
    seconds: float = 0
    generated: int = 0
    cached: int = 0

    @property
    def ttft(self) -> float:
        return self.token_times[0]


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int
    log_file: Path
    key: str | None = None
    tls: ssl.SSLContext | None = None

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def send(self, path: str, body: object) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(HOST, self.port, timeout=PATIENCE_S)
        if self.tls:
            connection.connect()
            connection.sock = self.tls.wrap_socket(connection.sock, server_hostname=HOST)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        headers = {"Content-Type": "application/json"}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    @contextlib.contextmanager
    def request(self, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(self.send(path, body)) as connection:
            response = connection.getresponse()
            if response.status != 200:
                raise ConnectionError(f"{path} gave {response.status}: {response.read()!r}")
            yield response

    def post(self, path: str, body: object) -> Any:
        with self.request(path, body) as response:
            return json.load(response)

    def complete(self, tokens: list[int], count: int, **extra: Any) -> Reply:
        """Streams exactly `count` greedy tokens, or raises."""
        body = GREEDY_STREAM | {"prompt": tokens, "max_tokens": count} | extra
        reply = Reply()
        sent = time.perf_counter()
        with self.request("/v1/completions", body) as response:
            for line in response:
                event = json.loads(line[6:]) if line.startswith(b"data: {") else {}
                if event.get("choices"):
                    reply.token_times.append(time.perf_counter() - sent)
                if usage := event.get("usage"):
                    reply.generated = usage["completion_tokens"]
                    reply.cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
        reply.seconds = time.perf_counter() - sent
        if reply.generated != count:
            raise ConnectionError(f"asked for {count} tokens and got {reply.generated}")
        return reply

    def complete_at_once(self, prompts: list[list[int]], count: int) -> int:
        """Opens all the streams before the server sees any. Returns how many were whole."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            bodies = [GREEDY_STREAM | {"prompt": tokens, "max_tokens": count} for tokens in prompts]
            connections = [self.send("/v1/completions", body) for body in bodies]
        finally:
            self.process.send_signal(signal.SIGCONT)
        whole = 0
        for connection in connections:
            with contextlib.closing(connection):
                text = connection.getresponse().read().decode()
                whole += f'"completion_tokens":{count},' in text and text.endswith("[DONE]\n\n")
        return whole

    def metrics(self) -> Callable[..., float]:
        """One scrape, as a function from a name and label values to the sum of those series."""
        with self.request("/metrics") as response:
            series = re.findall(r"^([\w:]+)(\{.*})? (\S+)$", response.read().decode(), re.M)
        return lambda wanted, *values: sum(
            float(number)
            for name, labels, number in series
            if name == wanted and all(f'"{value}"' in labels for value in values)
        )

    def _processes(self) -> list[Path]:
        """The server and its children."""
        folders = [Path(f"/proc/{self.process.pid}")]
        for children in folders[0].glob("task/*/children"):
            folders += [Path("/proc", pid) for pid in children.read_text().split()]
        return folders

    def cpu_seconds(self) -> float:
        # Linux's id for the CPU clock of another process.
        return sum(time.clock_gettime(~int(folder.name) << 3 | 2) for folder in self._processes())

    def reset_peak_memory(self) -> None:
        for folder in self._processes():
            (folder / "clear_refs").write_text("5")

    def peak_memory_bytes(self) -> int:
        return sum(_status_bytes(folder, "VmHWM") for folder in self._processes())

    def memory_bytes(self) -> int:
        return _status_bytes(Path(f"/proc/{self.process.pid}"), "VmRSS")

    def is_ready(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"a server exited:\n{self.log()}")
        with contextlib.suppress(OSError), self.request("/health"):
            return True
        return False


def poisson_waits(server: Server, rate: float, prompts: list[list[int]], count: int) -> list[float]:
    """Each prompt's TTFT, from when it was due. The arrivals are the same every time."""
    generator = random.Random(1)
    drawn = list(itertools.accumulate(generator.expovariate(1) for _ in prompts))
    due = [moment / drawn[-1] * len(prompts) / rate for moment in drawn]  # So that `rate` is exact.
    start = time.perf_counter()

    def ask(index: int) -> float:
        time.sleep(max(0, start + due[index] - time.perf_counter()))
        late = time.perf_counter() - start - due[index]
        return late + server.complete(prompts[index], count).ttft

    return concurrently(ask, range(len(prompts)), len(prompts))


def _status_bytes(process: Path, name: str) -> int:
    return 1024 * int((process / "status").read_text().split(f"{name}:")[1].split()[0])


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("a server did not get there")
        time.sleep(0.02)


@contextlib.contextmanager
def running(
    command: Sequence[object], warm_up: bool = True, tls: ssl.SSLContext | None = None
) -> Iterator[Server]:
    """The command must take --host and --port."""
    port = free_port()
    words = [*map(str, command), "--host", HOST, "--port", str(port)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(words, stdout=log, stderr=log) as process,
    ):
        try:
            server = Server(process, port, Path(log.name), tls=tls)
            wait_until(server.is_ready)
            if warm_up:
                server.complete(prompt("warm-up", 64), 4)
            yield server
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()
