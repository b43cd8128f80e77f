"""Real Valkey servers, and a proxy that misbehaves on demand, all on loopback.

Each class is a context manager that leaves no process or file behind. `url` is for --remote-cache.
"""

import contextlib
import enum
import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from urllib.parse import quote

HOST = "127.0.0.1"
SLOTS = 16384
PATIENCE_S = 60


def _program(name):
    """Looks beside this Python first, where the project's environment has it."""
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    return shutil.which(name, path=path) or name


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def _url(port, password, tls=None):
    login = f":{quote(password, safe='')}@" if password else ""
    return f"{'rediss' if tls else 'redis'}://{login}{HOST}:{port}"


def _wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("Valkey did not get ready")
        time.sleep(0.01)


class Valkey(contextlib.AbstractContextManager):
    """One valkey-server, started with `flags`. Over a restart it keeps only what it saved.

    With `tls`, the files of its certificate, its key and its CA, it speaks only TLS, and requires a
    certificate of each client.
    """

    def __init__(self, *flags, password=None, tls=None):
        self.password = password
        self.port = free_port()
        self.url = _url(self.port, password, tls)
        self._folder = tempfile.TemporaryDirectory(prefix="kvkeep-valkey-")
        self._socket = Path(self._folder.name, "socket")
        self._flags = [*flags, *(["--requirepass", password] if password else [])]
        if tls:
            self._flags += ["--port", 0, "--tls-port", self.port, "--tls-cert-file", tls[0]]
            self._flags += ["--tls-key-file", tls[1], "--tls-ca-cert-file", tls[2]]
            self._flags += ["--tls-cluster", "yes", "--tls-replication", "yes"]
        self._process = None
        self.restart()

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def restart(self, *flags):
        """Starts it again on the same port, with more `flags`, killing it first if it runs."""
        self.kill()
        self._socket.unlink(missing_ok=True)
        log = Path(self._folder.name, "log")
        words = ["--bind", HOST, "--port", self.port, "--unixsocket", self._socket, "--save", ""]
        words += ["--dir", self._folder.name, "--logfile", log, *self._flags, *flags]
        self._process = subprocess.Popen([_program("valkey-server"), *map(str, words)])
        _wait_until(lambda: self._process.poll() is not None or self._answers())
        if self._process.poll() is not None:
            raise RuntimeError(f"valkey-server exited: {log.read_text() if log.exists() else ''}")

    def call(self, *words):
        """The reply as text, an array's elements one to a line. An error reply raises."""
        login = ["--no-auth-warning", "-a", self.password] if self.password else []
        command = [_program("valkey-cli"), "-e", "-s", self._socket, *login, *map(str, words)]
        done = subprocess.run(command, capture_output=True, timeout=PATIENCE_S)
        if done.returncode != 0:
            raise RuntimeError((done.stdout + done.stderr).decode(errors="replace"))
        return done.stdout.decode(errors="replace").strip()

    def block_keys(self):
        return self.call("KEYS", "kvkeep:*:block:*").split()

    def redirects(self):
        """How many MOVED and ASK replies it has given."""
        lines = self.call("INFO", "errorstats").split()
        kinds = ("errorstat_MOVED:", "errorstat_ASK:")
        return sum(int(line.split("=")[1]) for line in lines if line.startswith(kinds))

    def _answers(self):
        with contextlib.suppress(RuntimeError):
            return self.call("PING") == "PONG"
        return False


class Cluster(contextlib.AbstractContextManager):
    """Three primaries in `nodes`, each with a third of the slots. `url` names the first."""

    def __init__(self, password=None, tls=None):
        flags = ["--cluster-enabled", "yes", "--cluster-require-full-coverage", "no"]
        flags += ["--cluster-allow-replica-migration", "no", "--cluster-ping-interval", 100]
        bus_ports = [free_port() for _ in range(3)]
        with contextlib.ExitStack() as stack:
            self.nodes = [
                stack.enter_context(
                    Valkey(*flags, "--cluster-port", port, password=password, tls=tls)
                )
                for port in bus_ports
            ]
            self._join(bus_ports)
            self._stack = stack.pop_all()
        self.url = self.nodes[0].url

    def __exit__(self, *_):
        self._stack.close()

    def block_keys(self):
        return [key for node in self.nodes for key in node.block_keys()]

    def redirects(self):
        return sum(node.redirects() for node in self.nodes)

    def reshard(self, max_slots=16):
        """Moves slots that hold blocks to the next node, one by one. Returns how many it moved."""
        keys = sorted(self.block_keys())[:max_slots]
        slots = {int(self.nodes[0].call("CLUSTER", "KEYSLOT", key)) for key in keys}
        for slot in slots:
            owner = self._owners[slot]
            self._owners[slot] = (owner + 1) % len(self.nodes)
            self._move(slot, self.nodes[owner], self.nodes[self._owners[slot]])
        return len(slots)

    def _join(self, bus_ports):
        self._owners = [slot * len(self.nodes) // SLOTS for slot in range(SLOTS)]
        self._ids = {node: node.call("CLUSTER", "MYID") for node in self.nodes}
        for i, node in enumerate(self.nodes):
            first = self._owners.index(i)
            node.call("CLUSTER", "SET-CONFIG-EPOCH", i + 1)
            node.call("CLUSTER", "ADDSLOTSRANGE", first, first + self._owners.count(i) - 1)
            for other, bus_port in zip(self.nodes[:i], bus_ports[:i], strict=True):
                node.call("CLUSTER", "MEET", HOST, other.port, bus_port)
        ready = {"cluster_state:ok", f"cluster_slots_ok:{SLOTS}"}
        _wait_until(
            lambda: all(ready <= set(n.call("CLUSTER", "INFO").split()) for n in self.nodes)
        )

    def _move(self, slot, source, target):
        target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", self._ids[source])
        source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", self._ids[target])
        login = ["AUTH", target.password] if target.password else []
        while keys := source.call("CLUSTER", "GETKEYSINSLOT", slot, 100).split():
            timeout_ms = PATIENCE_S * 1000
            source.call("MIGRATE", HOST, target.port, "", 0, timeout_ms, *login, "KEYS", *keys)
        for node in [target, *self.nodes]:
            node.call("CLUSTER", "SETSLOT", slot, "NODE", self._ids[target])


class Mode(enum.Enum):
    PASS = enum.auto()
    REFUSE = enum.auto()  # Refuses new connections, and closes those that are open.
    STALL = enum.auto()  # Accepts, and then neither reads nor answers.
    TRICKLE = enum.auto()  # Answers a byte every 10 ms.
    CLOSE_MID_VALUE = enum.auto()  # Hangs up inside any reply that holds a block.
    ANSWER_LATE = enum.auto()  # Holds replies for `delay_s`.


class Proxy(contextlib.AbstractContextManager):
    """Stands in front of one `Valkey`. Setting `mode` also affects open connections."""

    _TICK_S = 0.01

    def __init__(self, server, delay_s=5.0):
        self.delay_s = delay_s
        self._server = server
        self._mode = Mode.REFUSE
        self._listener = self._bind(0)
        self.port = self._listener.getsockname()[1]
        self.url = _url(self.port, server.password)
        self.mode = Mode.PASS

    def __exit__(self, *_):
        self.mode = Mode.REFUSE
        self._listener.close()

    @property
    def mode(self):
        return self._mode

    @mode.setter
    def mode(self, mode):
        was_refusing, self._mode = self._mode is Mode.REFUSE, mode
        if was_refusing and mode is not Mode.REFUSE:
            self._listener.listen()
            self._acceptor = threading.Thread(target=self._accept, daemon=True)
            self._acceptor.start()
        elif mode is Mode.REFUSE and not was_refusing:
            self._listener.shutdown(socket.SHUT_RDWR)
            self._acceptor.join()
            self._listener.close()
            self._listener = self._bind(self.port)  # Keeps the port, and refuses.

    @staticmethod
    def _bind(port):
        listener = socket.socket()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((HOST, port))
        return listener

    def _accept(self):
        relays = []
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                relays.append((client, threading.Thread(target=self._relay, args=[client])))
                relays[-1][1].start()
        for client, thread in relays:
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
            thread.join()

    def _relay(self, client):
        address = (HOST, self._server.port)
        with client, contextlib.suppress(OSError), socket.create_connection(address) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([client, server], [], [])[0][0]
                self._hold(Mode.STALL, float("inf"))
                if not (data := source.recv(1 << 20)):
                    return
                if source is client:
                    server.sendall(data)
                elif not self._answer(client, data):
                    return

    def _answer(self, client, data):
        """Passes on a piece of a reply. False if the connection should end."""
        self._hold(Mode.ANSWER_LATE, self.delay_s)
        while data and self._mode is Mode.TRICKLE:
            client.sendall(data[:1])
            data = data[1:]
            time.sleep(self._TICK_S)
        value_at = data.find(b"\r\nKVK\x01") if self._mode is Mode.CLOSE_MID_VALUE else -1
        client.sendall(data if value_at < 0 else data[: value_at + 1000])
        return value_at < 0

    def _hold(self, mode, seconds):
        until = time.monotonic() + seconds
        while self._mode is mode and time.monotonic() < until:
            time.sleep(self._TICK_S)
