"""Many connections, too few file descriptors, and shutting down."""

import resource
import signal

import pytest
from harness import (
    COMPLETIONS,
    GENERATED,
    GREEDY,
    HELD,
    PATIENCE_S,
    RUNNING,
    WAITING,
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
