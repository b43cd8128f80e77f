"""Starts the built program on a loopback port, and talks to it as a client would."""

import contextlib
import copy
import http.client
import json
import os
import random
import re
import select
import signal
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

BUILD = Path(__file__).resolve().parents[2] / "build"
PROGRAM = Path(os.environ.get("KVKEEP_TEST_PROGRAM", BUILD / "kvkeep")).absolute()
MODELS = BUILD / "models"
LLAMA = MODELS / "llama.gguf"
KV_BYTES_PER_TOKEN = 512  # Of LLAMA.
BLOCK = 16
PATIENCE_S = 120

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
GREEDY = {"temperature": 0, "ignore_eos": True}

RUNNING = "vllm:num_requests_running"
WAITING = "vllm:num_requests_waiting"
PREEMPTIONS = "vllm:num_preemptions_total"
GENERATED = "vllm:generation_tokens_total"
COMPUTED = "kvkeep_computed_tokens_total"
FREE, CACHED, HELD = (f"kvkeep_kv_cache_bytes/{state}" for state in ("free", "cached", "held"))


def tokens(seed, count):
    return random.Random(seed).choices(range(1000), k=count)


def user(content):
    return [{"role": "user", "content": content}]


def pool(token_count):
    return "--kv-cache-memory", token_count * KV_BYTES_PER_TOKEN


def tier(figure, name):
    return f"kvkeep_tier_{figure}/{name}"


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def together(function, items):
    items = list(items)
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)
    return result


def run(*arguments):
    command = [PROGRAM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)


class Call:
    """A request that has been sent. Closing it closes its socket."""

    def __init__(self, address, method, path, body, headers=(), tls=None):
        self.connection = (
            http.client.HTTPSConnection(*address, timeout=PATIENCE_S, context=tls)
            if tls
            else http.client.HTTPConnection(*address, timeout=PATIENCE_S)
        )
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        self.connection.request(method, path, data, dict(headers))

    def has_answer(self):
        poller = select.poll()
        poller.register(self.connection.sock, select.POLLIN)
        return bool(poller.poll(0))

    def result(self):
        """The status, and the body as JSON if it is that. Decoding is strict."""
        with contextlib.closing(self):
            response = self.connection.getresponse()
            text = response.read().decode()
        is_json = response.getheader("Content-Type") == "application/json"
        return response.status, json.loads(text) if is_json else text

    def chunks(self):
        """A stream's chunks as they come. If read to its end, it must end with [DONE]."""
        response = self.connection.getresponse()
        assert response.status == 200, response.read()
        for line in response:
            if line == b"data: [DONE]\n":
                assert response.read() == b"\n"
                return self.close()
            if line.startswith(b"data: "):
                yield json.loads(line.removeprefix(b"data: ").decode())
        raise AssertionError("the stream was cut short")

    def close(self):
        self.connection.close()


class Server:
    """`kvkeep serve`, with one thread and a small cache unless `flags` say otherwise."""

    COMMAND = "serve"
    DEFAULTS = ("--threads", 1, "--kv-cache-memory", "16MiB", "--served-model-name", "test")

    def __init__(self, *flags, model=LLAMA, defaults=DEFAULTS, home=None, environment=(), **popen):
        self.headers = {}
        self.tls = None  # The context of a client that speaks HTTPS.
        popen.setdefault("env", os.environ | dict(environment))
        if home:
            # It is the state folder too, so that a server with a new one remembers nothing.
            popen["env"] |= {"KVKEEP_HOME": str(home), "XDG_STATE_HOME": ""}
        self.folder = tempfile.TemporaryDirectory()
        self.log_path = Path(self.folder.name) / "log"
        command = map(str, self._command(model, [*defaults, *flags]))
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                list(command), stderr=log, cwd=self.folder.name, **popen
            )
        found = wait_for(self._find_url)
        self.url, self.address = found[1], (found[2], int(found[3]))

    def _command(self, model, flags):
        return [PROGRAM, self.COMMAND, model, "--port", 0, *flags]

    def _find_url(self):
        assert self.process.poll() is None, self.log()
        return re.search(r" at (https?://\[?(\S+?)]?:(\d+))\n", self.log())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        status = self.process.poll()
        self.process.kill()
        self.process.wait()
        self.last_log = self.log()
        with self.folder:
            assert status is None or status >= 0, f"the server crashed:\n{self.log()}"

    def log(self):
        return self.log_path.read_text(errors="replace")

    def fingerprint(self):
        return re.search(r"Numerics fingerprint: (\w+)", self.log())[1]

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        assert self.process.wait(PATIENCE_S) == 0

    def reload(self):
        """Sends SIGHUP, and returns what is logged until the tenants have been dealt with."""
        before = len(self.log())
        self.process.send_signal(signal.SIGHUP)
        wait_for(lambda: re.search("(Reloaded|old tenants).*\n", self.log()[before:]))
        return self.log()[before:]

    def kill(self):
        """Ends it as a crash would, which is then no failure of the test."""
        self.process.kill()
        self.process.wait()
        self.process.returncode = 0

    def as_caller(self, api_key, **headers):
        """The same server, as seen by a client that sends this key."""
        caller = copy.copy(self)
        caller.headers = {"Authorization": f"Bearer {api_key}"} | headers
        return caller

    @contextlib.contextmanager
    def paused(self):
        """Requests that are sent meanwhile arrive together."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        yield
        self.process.send_signal(signal.SIGCONT)

    def client(self):
        http_client = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self.headers.get("Authorization", "none").split()[-1],
            max_retries=0,
            http_client=http_client,
        )

    def connect(self):
        return socket.create_connection(self.address, timeout=PATIENCE_S)

    def call(self, method, path, body=None):
        return Call(self.address, method, path, body, self.headers, self.tls)

    def send(self, path, body):
        return self.call("POST", path, body)

    def get(self, path):
        return self.call("GET", path).result()

    def post(self, path, **body):
        """The reply to a request that must succeed."""
        status, reply = self.send(path, body).result()
        assert status == 200, reply
        return reply

    def refusal(self, path, body, status=400):
        """The error of a request that must fail."""
        found, reply = self.send(path, body).result()
        assert found == status, reply
        assert set(reply["error"]) == {"message", "type", "param", "code"}
        return reply["error"]

    def stream(self, path, **body):
        return list(self.send(path, body | {"stream": True}).chunks())

    def complete(self, prompt, max_tokens, **extra):
        return self.post(COMPLETIONS, prompt=prompt, max_tokens=max_tokens, **GREEDY | extra)

    def chat(self, messages, max_tokens, **extra):
        return self.post(CHAT, messages=messages, max_tokens=max_tokens, **GREEDY | extra)

    def ask_like(self, cold, prompt):
        """The cached tokens of a request whose text and log-probabilities must be `cold`'s."""
        reply = self.complete(prompt, 8, logprobs=5)
        assert reply["choices"] == cold.complete(prompt, 8, logprobs=5)["choices"]
        return cached(reply)

    def erase(self, **body):
        status, reply = self.call("DELETE", "/v1/cache", body or None).result()
        return status, reply["erased"], reply["pending"]

    def metrics(self):
        """One scrape. A series is named `metric/value`, by each label but the model's name."""
        found = {}
        for name, labels, number in re.findall(
            r"^([\w:]+)\{(.*)} (\S+)$", self.get("/metrics")[1], re.M
        ):
            values = re.findall(r'="((?:[^"\\]|\\.)*)"', labels)[1:]
            found["/".join([name, *values])] = float(number)
        return found

    def wait_for_metrics(self, condition):
        return wait_for(lambda: condition(found := self.metrics()) and found)

    def wait_until_idle(self):
        return self.wait_for_metrics(lambda found: found[RUNNING] + found[WAITING] == 0)

    def wait_until_written(self):
        """Until no tier has blocks left to write."""
        return self.wait_for_metrics(
            lambda found: not any(found[name] for name in found if "pending_blocks" in name)
        )


class Daemon(Server):
    """`kvkeep store`, which has no tier unless `flags` give one."""

    def __init__(self, socket, *flags, defaults=("--port", 0), **options):
        self.socket = socket
        super().__init__(*flags, model=socket, defaults=defaults, **options)

    def _command(self, model, flags):
        return [PROGRAM, "store", "--socket", model, *flags]

    def metrics(self):
        """One scrape. A series is named `metric/value`, by each label."""
        series = re.findall(r"^(\w+)(\{.*})? (\S+)$", self.get("/metrics")[1], re.M)
        return {
            "/".join([name, *re.findall(r'="(.*?)"', labels)]): float(number)
            for name, labels, number in series
        }

    def wait_for_clients(self, count):
        self.wait_for_metrics(lambda found: found["kvkeep_store_clients"] == count)
