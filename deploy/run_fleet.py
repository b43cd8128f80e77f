#!/usr/bin/env python3
"""Runs replicas of `kvkeep serve`, a Valkey that they share, and vllm-router, all on loopback.

Flags after `--` go to every replica, with its number in place of {replica}. A process that exits
is started again. Ctrl-C stops them all once their requests are answered, and a second one at once.
See docs/internals/fleet.md.
"""

import argparse
import contextlib
import ctypes
import fcntl
import http.client
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

HOST = "127.0.0.1"
DEPLOY = Path(__file__).resolve().parent
RESTART_AFTER_CRASH_S = 5
PR_SET_PDEATHSIG = 1
SECRET_VARIABLES = "KVKEEP_API_KEY", "KVKEEP_REMOTE_CACHE"


class FleetError(Exception):
    pass


@dataclass
class Options:
    model: str
    folder: Path
    replicas: int = 3
    port: int = 30000
    valkey_memory: str | None = "1gb"  # None is no Valkey.
    tenants: Path | None = None
    kvkeep: str | None = None
    router_python: str = sys.executable
    serve_flags: Sequence[str] = ()
    router_flags: Sequence[str] = ()

    @property
    def ports(self) -> range:
        """The router's, each replica's, Valkey's, and that of the router's metrics."""
        return range(self.port, self.port + self.replicas + 3)


class Process:
    """A program that can be started again. Its log and pid file are named after it."""

    def __init__(
        self,
        name: Path,
        command: Sequence[object],
        answers: Callable[[], bool],
        variables: Mapping[str, str],
    ) -> None:
        self.name, self.answers = name.name, answers
        self.log, self.pid_file = name.with_suffix(".log"), name.with_suffix(".pid")
        self.command = [str(word) for word in command]
        own = {k: v for k, v in os.environ.items() if k not in SECRET_VARIABLES}
        self.variables = own | dict(variables)
        self.child: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        prctl = ctypes.CDLL(None).prctl
        with self.log.open("ab") as log:
            # Ctrl-C reaches only us, who stop them in order. If we are killed, they stop too.
            self.child = subprocess.Popen(
                self.command,
                env=self.variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM),
            )
        self.pid_file.write_text(f"{self.child.pid}\n")

    def status(self) -> int | None:
        """None while it runs."""
        status = self.child.poll() if self.child else 0
        if status is not None:
            self.pid_file.unlink(missing_ok=True)
        return status

    def wait_until_ready(self) -> None:
        while self.status() is None:
            if self.answers():
                return
            time.sleep(0.05)
        last_lines = "\n".join(self.log.read_text(errors="replace").splitlines()[-5:])
        raise FleetError(f"{self.name} did not start. {self.log} ends with:\n{last_lines}")

    def send(self, number: signal.Signals) -> None:
        if self.child:
            self.child.send_signal(number)

    def wait(self) -> int:
        if self.child:
            self.child.wait()
        return self.status() or 0


def find_program(name: str, in_checkout: str, advice: str) -> str:
    folders = [str(Path(sys.executable).parent), *os.get_exec_path(), DEPLOY.parent / in_checkout]
    if found := shutil.which(name, path=os.pathsep.join(map(str, folders))):
        return found
    raise FleetError(f"{name} is not on PATH. {advice}")


def write_private(path: Path, text: str) -> None:
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        file.write(text)
    Path(file.name).replace(path)


def kept_secret(path: Path) -> str:
    if not path.exists():
        write_private(path, secrets.token_hex(32))
    if not (secret := path.read_text().strip()):
        raise FleetError(f"{path} is empty. Remove it to get a new one.")
    return secret


def check_ports(ports: range) -> None:
    if ports.start < 1 or ports.stop > 65536:
        raise FleetError(f"--port and the {len(ports) - 1} after it must be from 1 to 65535.")
    for port in ports:
        try:
            socket.create_server((HOST, port)).close()
        except OSError as error:
            raise FleetError(
                f"Port {port} cannot be used: {os.strerror(error.errno or 0)}. "
                f"The fleet needs {len(ports)} in a row, from --port."
            ) from error


def accepts(port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((HOST, port), timeout=5):
        return True
    return False


def is_healthy(port: int) -> bool:
    connection = http.client.HTTPConnection(HOST, port, timeout=5)
    with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


class Fleet:
    """The processes, none of them started. `sockets` is a private folder with a short path."""

    def __init__(self, options: Options, sockets: Path) -> None:
        self.options = options
        self.key_file = options.folder / "api.key"
        self.key = kept_secret(self.key_file)
        password = secrets.token_hex(32)
        self.valkey = [self._valkey(password)] if options.valkey_memory else []
        self.replicas = [self._replica(n + 1, password, sockets) for n in range(options.replicas)]
        self.router = self._router()
        self.processes = [*self.valkey, *self.replicas, self.router]

    def _valkey(self, password: str) -> Process:
        program = find_program("valkey-server", ".toolchain/env/bin", "Install Valkey.")
        folder, port = self.options.folder, self.options.ports[-2]
        write_private(folder / "valkey.conf", f"requirepass {password}\n")
        command = [program, folder / "valkey.conf", "--bind", HOST, "--port", port, "--save", ""]
        command += ["--dir", folder, "--maxmemory", self.options.valkey_memory]
        command += ["--maxmemory-policy", "volatile-lru"]
        return Process(folder / "valkey", command, lambda: accepts(port), {})

    def _replica(self, number: int, password: str, sockets: Path) -> Process:
        options, port = self.options, self.options.ports[number]
        program = options.kvkeep or find_program("kvkeep", "build", "Install it, or give --kvkeep.")
        kept_secret(options.folder / "cache.key")
        # Events hold prompts, which any user of the machine could read from a port.
        events = {
            "enable_kv_cache_events": True,
            "endpoint": f"ipc://{sockets}/events-{number}",
            "replay_endpoint": f"ipc://{sockets}/replay-{number}",
        }
        threads = max(1, len(os.sched_getaffinity(0)) // options.replicas)
        command: list[object] = [program, "serve", options.model, "--threads", threads]
        # Longer than the router takes to see a failing /health.
        command += ["--kv-cache-memory", "1GiB", "--shutdown-delay", 3]
        command += ["--cache-key-file", options.folder / "cache.key"]
        command += ["--kv-events-config", json.dumps(events)]
        command += ["--tenants", options.tenants] if options.tenants else []
        command += [flag.replace("{replica}", str(number)) for flag in options.serve_flags]
        command += ["--host", HOST, "--port", port]
        variables = {"KVKEEP_API_KEY": self.key}
        if self.valkey:
            variables["KVKEEP_REMOTE_CACHE"] = f"redis://:{password}@{HOST}:{options.ports[-2]}"
        name = options.folder / f"replica-{number}"
        return Process(name, command, lambda: is_healthy(port), variables)

    def _router(self) -> Process:
        options = self.options
        command: list[object] = [options.router_python, DEPLOY / "helm/files/router.py"]
        command += ["--worker-urls", *(f"http://{HOST}:{port}" for port in options.ports[1:-2])]
        command += ["--prometheus-port", options.ports[-1], *options.router_flags]
        command += ["--host", HOST, "--port", options.port]
        # With a key of its own it would take no tenant's.
        variables = {} if options.tenants else {"KVKEEP_API_KEY": self.key}
        return Process(options.folder / "router", command, lambda: accepts(options.port), variables)

    def start(self) -> None:
        # The first replica goes alone, since it may have a model to download and convert. The
        # router goes last, since it asks each replica where its events are.
        for group in (self.valkey, self.replicas[:1], self.replicas[1:], [self.router]):
            for process in group:
                process.start()
            for process in group:
                process.wait_until_ready()

    def stop(self) -> None:
        """Each group finishes its work while those that it calls still run."""
        try:
            for group in ([self.router], self.replicas, self.valkey):
                for process in group:
                    process.send(signal.SIGINT)  # With no router, a replica needs no delay.
                for process in group:
                    process.wait()
        finally:
            for process in self.processes:
                process.send(signal.SIGKILL)
                process.wait()


@contextlib.contextmanager
def running_fleet(options: Options) -> Iterator[Fleet]:
    """Yields once the router takes requests."""
    if options.replicas < 1:
        raise FleetError("--replicas must be at least 1.")
    options.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (options.folder / "lock").open("w") as lock, tempfile.TemporaryDirectory() as sockets:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise FleetError(f"A fleet runs in {options.folder}. Give another --folder.") from error
        check_ports(options.ports)
        for stale in options.folder.glob("replica-*.pid"):
            stale.unlink()
        fleet = Fleet(options, Path(sockets))
        try:
            fleet.start()
            yield fleet
        finally:
            fleet.stop()


def restart_forever(fleet: Fleet) -> None:
    due: dict[Process, float] = {}
    while True:
        for process in fleet.processes:
            status = process.status()
            if status is not None and process not in due:
                say(f"{process.name} exited with {status}, and will start again. See {process.log}")
                due[process] = time.monotonic() + (RESTART_AFTER_CRASH_S if status else 0)
            if process in due and due[process] <= time.monotonic():
                del due[process]
                process.start()
        time.sleep(0.2)


def say(line: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may have gone.
        print(line, file=sys.stderr, flush=True)


def parse(words: list[str]) -> Options:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    parser = argparse.ArgumentParser(
        usage="%(prog)s MODEL [FLAGS] [-- FLAGS OF kvkeep serve]", description=__doc__
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="as for kvkeep serve")
    add("--replicas", type=int, default=Options.replicas, help="default: %(default)s")
    add(
        "--port",
        type=int,
        default=Options.port,
        help="the router's (default: %(default)s); the others take the next ones",
    )
    add(
        "--folder",
        type=Path,
        default=state / "kvkeep/fleet",
        help="for keys, logs and pid files (default: %(default)s)",
    )
    add("--valkey-memory", default=Options.valkey_memory, help="default: %(default)s")
    add("--tenants", type=Path, help="as for kvkeep serve")
    add("--kvkeep", help="the program (default: on PATH, or this checkout's)")
    add("--router-python", default=sys.executable, help="one that has vllm-router (default: this)")
    end = words.index("--") if "--" in words else len(words)
    options = Options(**vars(parser.parse_args(words[:end])), serve_flags=words[end + 1 :])
    for flag in options.serve_flags:
        if flag.split("=")[0] in ("--host", "--port", "--api-key", "--tenants", "--ssl-certfile"):
            parser.error(f"{flag.split('=')[0]} cannot be one of the replicas' flags")
    options.folder = options.folder.absolute()
    return options


def main() -> None:
    options = parse(sys.argv[1:])
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, signal.default_int_handler)
    say(f"Starting {options.replicas} replicas. The logs are in {options.folder}")
    try:
        with running_fleet(options) as fleet:
            say(f"The API key is in {fleet.key_file}")
            if options.tenants:
                say("Warning: with tenants, any local user can add a replica to the router")
            say(f"Serving at http://{HOST}:{options.port}")
            restart_forever(fleet)
    except KeyboardInterrupt:
        say("Stopped")
    except (FleetError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
