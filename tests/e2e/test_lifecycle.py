"""Many connections, too few file descriptors, starting, and shutting down."""

import contextlib
import os
import pty
import re
import resource
import signal
import socket
import subprocess

import pytest
from harness import (
    COMPLETIONS,
    GENERATED,
    GREEDY,
    HELD,
    LLAMA,
    PATIENCE_S,
    PROGRAM,
    RUNNING,
    WAITING,
    Call,
    Server,
    tokens,
    wait_for,
)


@pytest.fixture
def blocked(serve, endless_model):
    """A server whose one running place is taken, and the call that holds it until it is closed."""
    server = serve("--max-num-seqs", 1, model=endless_model)
    holder = server.send(COMPLETIONS, GREEDY | {"prompt": "Hi", "max_tokens": 10**6})
    server.wait_for_metrics(lambda found: found[RUNNING] == 1)
    return server, holder


@pytest.mark.bulk
def test_a_thousand_open_streams_all_finish(blocked):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    server, holder = blocked
    body = GREEDY | {"max_tokens": 2, "stream": True}
    calls = [server.send(COMPLETIONS, body | {"prompt": tokens(i, 3)}) for i in range(1000)]
    server.wait_for_metrics(lambda found: found[WAITING] == 1000)
    holder.close()
    assert [len(list(call.chunks())) for call in calls] == [3] * 1000
    assert server.wait_until_idle()[HELD] == 0


def test_a_streams_headers_wait_for_admission(blocked):
    server, holder = blocked
    call = server.send(COMPLETIONS, {"prompt": "Hi", "stream": True})
    server.wait_for_metrics(lambda found: found[WAITING] == 1)
    assert not call.has_answer()
    holder.close()
    assert call.connection.getresponse().status == 200


def test_a_full_queue_refuses_a_whole_batch(blocked):
    server, _ = blocked
    calls = [server.send(COMPLETIONS, {"prompt": [[1]] * 250}) for _ in range(16)]
    server.wait_for_metrics(lambda found: found[WAITING] == 4000)
    server.refusal(COMPLETIONS, {"prompt": [[1]] * 250, "stream": True}, 429)
    calls.pop().close()
    server.wait_for_metrics(lambda found: found[WAITING] == 3750)


def test_clients_wait_while_file_descriptors_run_out(serve):
    server = serve(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)))
    idle = [server.connect() for _ in range(100)]
    call = server.send(COMPLETIONS, {"prompt": "Hi"})
    wait_for(lambda: "open files" in server.log())
    for connection in idle:
        connection.close()
    assert call.result()[0] == 200


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_accepted_requests_finish(blocked, number):
    server, holder = blocked
    body = GREEDY | {"prompt": "Hi", "max_tokens": 20}
    whole, streamed = (server.send(COMPLETIONS, body | {"stream": s}) for s in (False, True))
    idle = server.connect()
    server.wait_for_metrics(lambda found: found[WAITING] == 2 and found[GENERATED] > 0)
    server.process.send_signal(number)
    assert idle.recv(1) == b""
    with pytest.raises(ConnectionRefusedError):
        server.connect()
    holder.close()
    assert whole.result()[1]["usage"]["completion_tokens"] == 20
    assert len(list(streamed.chunks())) == 21
    assert server.process.wait(PATIENCE_S) == 0


def test_a_second_signal_stops_at_once(blocked):
    server, holder = blocked
    server.process.terminate()
    wait_for(lambda: "signal again" in server.log())
    server.process.terminate()
    assert server.process.wait(PATIENCE_S) == 128 + signal.SIGTERM
    with pytest.raises(ConnectionError):
        holder.result()


@pytest.fixture
def loading(tmp_path, socket_path):
    """Starts a command that stands still as it starts, until its key is written to a pipe."""
    key = tmp_path / "key"
    os.mkfifo(key)
    disk = "--disk-cache", tmp_path / "kv", "--disk-cache-size", "16MiB"
    with contextlib.ExitStack() as stack:

        def start(command):
            with socket.create_server(("127.0.0.1", 0)) as free:
                address = free.getsockname()
            flags = {
                "serve": (LLAMA, *Server.DEFAULTS, *disk),
                "store": ("--socket", socket_path, *disk),
                "gate": ("--upstream", f"http://127.0.0.1:{address[1]}/none"),
            }[command]
            words = PROGRAM, command, *flags, "--port", address[1], "--cache-key-file", key
            process = stack.enter_context(subprocess.Popen(list(map(str, words))))
            stack.callback(process.kill)
            return process, address, stack.enter_context(key.open("w"))

        yield start


@pytest.mark.parametrize("command", ["serve", "gate", "store"])
def test_every_route_answers_503_until_the_start_is_over(loading, command):
    process, address, key = loading(command)
    process.send_signal(signal.SIGHUP)
    for method, path, body in ("GET", "/health", None), ("POST", COMPLETIONS, {"prompt": "Hi"}):
        status, reply = Call(address, method, path, body).result()
        assert (status, reply["error"]["code"]) == (503, "starting")
    key.write("k" * 32)
    key.close()
    wait_for(lambda: Call(address, "GET", "/health", None).result()[0] == 200)


def test_a_signal_ends_a_server_that_is_still_loading(loading):
    process, _, _ = loading("serve")
    process.terminate()
    assert process.wait(PATIENCE_S) == -signal.SIGTERM


def test_during_the_shutdown_delay_health_fails_and_requests_are_still_served(serve):
    server = serve("--shutdown-delay", 3600)
    assert server.get("/health")[0] == 200
    server.process.terminate()
    wait_for(lambda: "taking more" in server.log())
    status, reply = server.get("/health")
    assert (status, reply["error"]["code"]) == (503, "stopping")
    with contextlib.closing(server.send(COMPLETIONS, {"prompt": "Hi"})) as call:
        response = call.connection.getresponse()
        assert (response.status, response.getheader("Connection")) == (200, "close")


@pytest.mark.parametrize(("number", "delay"), [(signal.SIGTERM, 1), (signal.SIGINT, 3600)])
def test_the_shutdown_delay_ends_and_ctrl_c_has_none(start_store, number, delay):
    start_store("--ram-cache", "16MiB", "--shutdown-delay", delay).stop(number)


def open_terminal():
    """Popen's options for a session that has it, and a function that closes it."""
    ends = pty.openpty()
    name = os.ttyname(ends[1])

    def take_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        os.open(name, os.O_RDWR)

    return {"start_new_session": True, "preexec_fn": take_terminal}, lambda: [*map(os.close, ends)]


def test_closing_its_terminal_stops_a_server(start_store):
    session, close_terminal = open_terminal()
    store = start_store("--ram-cache", "16MiB", **session)
    close_terminal()
    assert store.process.wait(PATIENCE_S) == 0


@pytest.mark.parametrize(
    ("job", "last_words", "outcome"),
    [
        ("", "kill -HUP $!", "Finishing"),
        ("nohup", "kill -HUP $!", "Reloaded"),
        ("", ":", "Reloaded"),
    ],
)
def test_a_job_ends_with_its_terminal_only_if_its_shell_says_so(
    socket_path, tmp_path, job, last_words, outcome
):
    session, close_terminal = open_terminal()
    log = tmp_path / "log"
    script = f'set -m; {job} "$@" >&2 & trap "" HUP; echo $!; read; {last_words}'
    words = PROGRAM, "store", "--socket", socket_path, "--port", "0", "--ram-cache", "16MiB"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log.open("w")}
    with (
        pipes["stderr"],
        subprocess.Popen(["bash", "-c", script, "-", *words], **pipes, **session) as shell,
    ):
        store = int(shell.stdout.readline())
        try:
            wait_for(lambda: "Serving" in log.read_text())
            close_terminal()
            shell.stdin.close()
            shell.wait(PATIENCE_S)
            if last_words == ":":  # An operator who has logged in anew.
                os.kill(store, signal.SIGHUP)
            assert wait_for(lambda: re.search("Finishing|Reloaded", log.read_text()))[0] == outcome
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(store, signal.SIGKILL)
