"""Types a page's commands as its reader would, in a folder that stands for the checkout.

What differs from the reader's machine:

- Each port in PORTS is a free one.
- MODEL is a link to the test model, since a path that exists wins over a hub name.
- `./dev run` is the program that is already built. tests/python/test_dev.py covers the rest of it.
- `serve` gets SERVE_FLAGS, so that a busy machine changes no result.
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from markdown_pages import ROOT

PROGRAM = Path(os.environ.get("KVKEEP_TEST_PROGRAM", ROOT / "build/kvkeep")).absolute()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PORTS = ("8000", "8001", "8640", "6379")
SERVE_FLAGS = "--threads 1 --cache-timeout 60s"
PATIENCE_S = 120

SERVER = re.compile(r"kvkeep (serve|gate|store) |valkey-server ")
SERVER_IS_READY = re.compile(r" at https?://\S+\n|Ready to accept connections")


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.socket()) for _ in range(count)]
        for listener in listeners:
            listener.bind(("127.0.0.1", 0))
        return [str(listener.getsockname()[1]) for listener in listeners]


def replace_words(text, replacements):
    return re.sub(rf"\b({'|'.join(replacements)})\b", lambda word: replacements[word[0]], text)


class Terminal:
    def __init__(self, folder, model, home):
        self.folder = folder
        self.ports = dict(zip(PORTS, free_ports(len(PORTS)), strict=True))
        self.servers = {}  # By the port that the page names.
        link(folder / MODEL, model)
        link(folder / "build/kvkeep", PROGRAM)
        for name in ("LICENSE", "deploy", "tests"):
            link(folder / name, ROOT / name)
        # The package as a wheel has it, with the extension beside the sources.
        native = (ROOT / "build/python/native").glob("_native*.so")
        for path in [*(ROOT / "python/kvkeep").iterdir(), *native]:
            link(folder / "site/kvkeep" / path.name, path)
        tools = [folder / "build", Path(sys.executable).parent, os.environ["PATH"]]
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("KVKEEP_")} | {
            "PATH": os.pathsep.join(map(str, tools)),
            "PYTHONPATH": str(folder / "site"),
            "KVKEEP_HOME": str(home),
            "XDG_STATE_HOME": str(folder / "state"),
            "no_proxy": "*",
        }

    def close(self):
        for server in self.servers.values():
            server.kill()
            server.wait()

    def type(self, command):
        """What a command prints: a server's log until it is ready, or else standard output."""
        command = command.replace("./dev run ", "kvkeep ")
        if SERVER.match(command):
            return self._start(command)
        # Variables pass from one command to the next, as in one shell.
        script = f"set -aeo pipefail\n{command}\nenv -0 > .variables"
        printed = self._run("bash", "-c", script)
        variables = (self.folder / ".variables").read_text().split("\0")[:-1]
        self.environment = dict(variable.split("=", 1) for variable in variables)
        return printed

    def python(self, program):
        return self._run("python", "-c", program)

    def _run(self, *words):
        done = subprocess.run(
            [replace_words(word, self.ports) for word in words],
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert done.returncode == 0, f"{words[-1]}\n{done.stdout}{done.stderr}"
        return done.stdout

    def _start(self, command):
        if command.startswith("kvkeep serve"):
            command += f" {SERVE_FLAGS} --port 8000"
        if command.startswith("kvkeep store"):
            command += " --port 8640"
        port = re.search(r"--port (\d+)", command)[1]
        if earlier := self.servers.get(port):
            earlier.send_signal(signal.SIGINT)  # The reader's Ctrl-C.
            assert earlier.wait(PATIENCE_S) == 0
        log = self.folder / f"{port}.log"
        with log.open("w") as output:
            self.servers[port] = subprocess.Popen(
                ["bash", "-c", "exec " + replace_words(command, self.ports)],
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        deadline = time.monotonic() + PATIENCE_S
        while not SERVER_IS_READY.search(printed := log.read_text()):
            assert self.servers[port].poll() is None, f"{command}\n{log.read_text()}"
            assert time.monotonic() < deadline, f"{command}\n{printed}"
            time.sleep(0.02)
        return replace_words(printed, {free: named for named, free in self.ports.items()})
