"""`kvkeep bench`. Measured times get only lower bounds, which a mock's delay guarantees."""

import contextlib
import importlib
import json
import os
import pty
import signal
import socket
import ssl
import subprocess
import threading
import time
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from bench_mock import FINISH, ROLE, Mock, token, usage
from harness import BUILD, PATIENCE_S, PROGRAM, pool, run, wait_for

SMALL = ("--prefix-tokens", 50, "--question-tokens", 5, "--output-tokens", 3, "--requests", 6)
STEPS = ("--sweep-values", "1,2")
KEY = "sk-a-secret-key"


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture
def mock():
    with contextlib.ExitStack() as mocks:
        yield lambda *arguments, **options: mocks.enter_context(Mock(*arguments, **options))


def bench(url, *flags, status=0):
    done = run("bench", url, *SMALL, *flags)
    assert done.returncode == status, done.stderr
    return done


def measure(url, *flags, status=0):
    return json.loads(bench(url, "--json", *flags, status=status).stdout)


def step(url, *flags, status=0):
    (only,) = measure(url, *flags, status=status)["steps"]
    return only


def column(measured, name):
    return [request[name] for request in measured["requests"]]


def failures(measured):
    return {found["cause"]: found["count"] for found in measured["summary"]["failures"]}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data + "\n"


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_the_model_is_found_from_any_form_of_the_url(mock, suffix):
    server = mock()
    assert measure(server.url + suffix)["url"] == server.url + "/v1"
    assert [body["model"] for body in server.bodies] == ["mock"] * 6


def test_flags_shape_the_request(mock):
    server = mock()
    extra = json.dumps({"temperature": None, "cache_salt": "s"})
    bench(server.url, "--model", "m", "--completions", "--no-ignore-eos", "--extra-body", extra)
    body = server.bodies[0]
    assert len(body.pop("prompt").split()) == 55
    options = {"stream": True, "stream_options": {"include_usage": True}}
    assert body == {"model": "m", "max_tokens": 3, "cache_salt": "s"} | options


def test_ignore_eos_is_dropped_only_where_it_is_rejected(mock):
    tolerant, strict = mock(), mock(rejected_fields={"ignore_eos"})
    assert measure(tolerant.url)["ignore_eos"] and tolerant.bodies[0]["ignore_eos"]
    assert "replies may end early" in bench(strict.url).stdout
    assert len(strict.bodies) == 6
    assert "unknown field stream" in bench(mock(rejected_fields={"stream"}).url, status=1).stderr


def test_https_needs_a_trusted_certificate(mock, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=mock"]
    files = ["-out", certificate, "-keyout", key]
    subprocess.run([*request, "-addext", "subjectAltName=IP:127.0.0.1", *files], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    server = mock(tls=tls)
    assert "certificate" in bench(server.url, status=1).stderr
    assert step(server.url, "--ca-file", certificate)["summary"]["succeeded"] == 6


def test_text_is_new_in_each_run_unless_a_seed_is_given(mock):
    server = mock()
    seed = measure(server.url)["workload"]["seed"]
    bench(server.url)
    bench(server.url, "--seed", seed)
    assert server.bodies[0]["messages"][0] != server.bodies[6]["messages"][0]
    assert server.bodies[:6] == server.bodies[12:]


def test_chats_send_the_real_replies_back(mock):
    def respond(exchange):
        exchange.begin()
        exchange.end(token('"é" '), token(str(exchange.index)), FINISH)

    server = mock(respond)
    measured = step(server.url, "--workload", "chat", "--working-set", 2)
    assert [m["content"] for m in server.bodies[5]["messages"][2::2]] == ['"é" 1', '"é" 3']
    assert column(measured, "warm") == [False] * 2 + [True] * 4


def test_requests_that_race_for_a_prefix_are_cold_whatever_the_server_claims(mock):
    together = threading.Barrier(300)

    def respond(exchange):
        if exchange.index < 300:
            together.wait(PATIENCE_S)
        exchange.answer(usage(prompt_tokens_details={"cached_tokens": 75}))

    measured = step(mock(respond).url, "--concurrency", 300, "--requests", 310)
    assert column(measured, "warm") == [False] * 300 + [True] * 10
    assert measured["summary"]["cached_share"] == 0.75


def test_a_stall_is_charged_to_the_requests_that_were_due_during_it(mock):
    def respond(exchange):
        time.sleep(0.5 if exchange.index == 0 else 0)
        exchange.answer()

    measured = step(mock(respond).url, "--rate", 1000, "--concurrency", 1, "--seed", 1)
    assert max(column(measured, "due_ms")) < 50  # By the seed, not by the clock.
    assert min(column(measured, "sent_ms")[1:]) >= 450
    assert min(column(measured, "ttft_ms")) >= 450
    assert not any(column(measured, "warm"))


def test_arrivals_do_not_wait_for_replies(mock):
    everyone = threading.Barrier(6)
    server = mock(lambda exchange: (everyone.wait(PATIENCE_S), exchange.answer()))
    measured = step(server.url, "--rate", 100)
    assert measured["summary"]["succeeded"] == 6
    assert min(column(measured, "sent_ms")) >= 0


def test_the_first_token_is_found_in_an_awkward_stream(mock):
    def respond(exchange):
        exchange.begin()
        exchange.events(ROLE)
        time.sleep(0.1)
        thought = {"choices": [{"delta": {"reasoning_content": "é"}}]}
        for chunk in (thought, token("a"), FINISH):
            for byte in f": ping\r\n\r\ndata:{json.dumps(chunk)}\r\n\r\n".encode():
                exchange.write(bytes([byte]))
        exchange.end()

    summary = step(mock(respond).url, "--requests", 1)["summary"]
    assert summary["ttft_ms"]["cold"]["p50"] >= 100
    assert summary["token_gap_ms"]["cold"]["count"] == 1


def test_counts_that_the_server_leaves_out_are_not_reported(mock):
    done = bench(mock().url, "--json")
    summary = json.loads(done.stdout)["steps"][0]["summary"]
    assert summary["cached_share"] is summary["output_tokens_per_s"] is None
    assert done.stderr.count("not reported") == 3
    zero = usage(prompt_tokens_details={"cached_tokens": 0})
    table = bench(mock(lambda exchange: exchange.answer(zero)).url).stdout
    assert "0.0% of prompt tokens" in table and "not reported" not in table


def test_failures_are_counted_by_cause(mock):
    def respond(exchange):
        match exchange.index:
            case 0 | 1:
                exchange.refuse(429, {"error": {"message": "busy"}})
            case 2:
                exchange.refuse(502, b"\xff\x1b[2J" + "é".encode() * 100_000)
            case 3:
                exchange.begin()
                exchange.end(token("a"), {"error": {"message": "no room"}})
            case 4:
                exchange.begin()
                exchange.events(token("a"))
                exchange.close_connection = True
            case _:
                exchange.answer()

    measured = step(mock(respond).url)
    expected = {"http_429": 2, "http_502": 1, "stream_error": 1, "broken_stream": 1}
    assert failures(measured) == expected
    assert measured["summary"]["ttft_ms"]["all"]["count"] == 1
    assert column(measured, "warm") == [False] * 4 + [True] * 2


def test_a_run_in_which_everything_fails_is_reported_and_is_a_failure(mock):
    server = mock(lambda exchange: exchange.hang())
    flags = ("--model", "m", "--timeout", 1, "--concurrency", 6)
    assert failures(step(server.url, *flags, status=1)) == {"timeout": 6}


@pytest.mark.parametrize("flags", [(), ("--model", "m")])
def test_an_unreachable_server_leaves_old_results_alone(tmp_path, flags):
    (tmp_path / "old.json").write_text("kept")
    outputs = ("--json", tmp_path / "old.json", "--html", tmp_path / "new.html")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        done = bench(f"127.0.0.1:{deaf.getsockname()[1]}", *flags, *outputs, status=1)
    assert "no_connection" in done.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.json": "kept"}


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--json missing/run.json", "cannot write missing/run.json"),
        ("--html .", "Is a directory"),
        ("--json same --html ./same", "named twice"),
        ("--compare absent.json", "cannot read absent.json: No such file"),
        ("--sweep working-set", "only --workload rag and"),
        ("--sweep-values 1,2", "needs --sweep"),
        ("--sweep concurrency --sweep-values 1,2.5", "2.5 is not a possible concurrency"),
        ("--sweep rate --sweep-values 2,1", "must rise"),
        ("--workload rag --sweep working-set --sweep-values 2,6", "no request would be warm"),
        ("--workload chat --working-set 2 --concurrency 3", "as many chat users"),
        ("--workload other", "shared,chat,rag,unique"),
        ("--rate nan", "--rate"),
        ("--extra-body [1]", "must be a JSON object"),
    ],
)
def test_mistakes_are_found_before_the_load(mock, tmp_path, monkeypatch, flags, complaint):
    monkeypatch.chdir(tmp_path)
    server = mock()
    done = run("bench", server.url, *SMALL, *flags.split())
    assert done.returncode > 0 and complaint in done.stderr
    assert not server.bodies


def test_the_key_is_sent_but_never_shown(mock, tmp_path, monkeypatch):
    def respond(exchange):
        exchange.refuse(500, {"error": {"message": f"echo {exchange.headers['Authorization']}"}})

    server = mock(respond, key=KEY)
    assert "--api-key" in bench(server.url, status=1).stderr
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\r\n")
    done = bench(server.url, "--json", "--html", tmp_path / "page", status=1)
    for output in (done.stdout, done.stderr, (tmp_path / "page").read_text()):
        assert "echo Bearer ***" in output and KEY not in output
    for url, *flags in [
        (server.url, "--api-key", KEY + "-wrong"),
        (server.url, "--api-key", KEY + "\nsecond line"),
        (server.url.replace("//", f"//user:{KEY}@"),),
    ]:
        assert KEY not in bench(url, *flags, status=1).stderr
    assert len(server.bodies) == 6


def test_an_interrupt_reports_what_was_measured(mock, tmp_path):
    server = mock(lambda exchange: exchange.answer() if exchange.index < 3 else exchange.hang())
    command = [PROGRAM, "bench", server.url, "--json", tmp_path / "run.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        wait_for(lambda: len(server.bodies) == 4)
        process.send_signal(signal.SIGINT)
        assert "3 succeeded and 0 failed" in process.communicate(timeout=PATIENCE_S)[0]
    assert process.returncode == 1
    assert json.loads((tmp_path / "run.json").read_text())["interrupted"]


def test_progress_shows_only_on_a_terminal(mock):
    server = mock()
    assert bench(server.url).stderr == ""
    screen, terminal = pty.openpty()
    command = [PROGRAM, "bench", server.url, "--requests", "6"]
    with os.fdopen(screen, "rb", buffering=0) as shown:
        subprocess.run(command, stderr=terminal, stdout=subprocess.DEVNULL, check=True)
        os.close(terminal)
        assert b"6/6, 0 failed" in shown.readline()


def test_urls_and_files_are_not_taken_for_each_other(mock, tmp_path):
    url, saved = mock().url, tmp_path / "saved.json"
    saved.write_text(run("bench", "--json", url).stdout)
    assert run("bench", "--compare", saved, saved, url).stdout.count("64 succeeded") == 3
    assert "put --compare before" in run("bench", saved).stderr


def test_a_sweep_finds_where_the_server_gives_out(mock):
    """The mock serves three documents in each step, and no step's text may return in another."""
    seen = []

    def respond(exchange):
        if exchange.index % 12 == 0:
            seen.append(set())
        seen[-1].add(exchange.body["messages"][0]["content"][:100])
        exchange.answer() if len(seen[-1]) <= 3 else exchange.refuse(503, {})

    flags = ("--workload", "rag", "--sweep", "working-set", "--requests", 12)
    measured = measure(mock(respond).url, *flags, "--sweep-values", "3,4,8")
    assert measured["cliff"] == {"before": 3, "after": 4}
    assert [len(documents) for documents in seen] == [3, 4, 8]
    assert len(set.union(*seen)) == 15


@pytest.mark.parametrize("setting", ["rate", "concurrency"])
def test_a_sweep_steps_through_the_given_values(mock, setting):
    steps = measure(mock().url, "--sweep", setting, "--sweep-values", "200,400")["steps"]
    assert [(s["load"][setting], s["summary"]["succeeded"]) for s in steps] == [(200, 6), (400, 6)]


def test_the_page_overlays_runs_and_keeps_their_words_as_text(mock, tmp_path):
    markup = "</title></svg><img src='x' onerror=\"y\">&amp;"
    server = mock(lambda e: e.answer() if e.index % 2 else e.refuse(500, {"error": "m" + markup}))
    before, sweep, path = tmp_path / "before.json", tmp_path / "s.json", tmp_path / "page.html"
    bench(server.url, "--json", before)
    bench(server.url, "--json", sweep, "--label", "s" + markup, "--sweep", "concurrency", *STEPS)
    saved = ("--compare", before, "--compare", sweep)
    bench(server.url, *saved, "--label", markup, "--html", path)
    page = Page(path)
    for text in ("before, warm", f"\n{markup}, warm", f"s{markup}, p95", "m" + markup):
        assert text in page.text
    assert "svg" in page.tags and not page.tags & {"img", "script", "link"}
    assert not page.attributes & {"src", "href", "onerror"}

    assert run("bench", *saved, *saved, "--html", path).returncode == 0
    assert "before (2), warm" in Page(path).text
    assert len(server.bodies) == 24


def test_the_readme_chart_is_exported_from_a_page(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BUILD.parent / "benchmarks")
    waits = {"ours": {1: 0.2, 2: 0.4}, "<theirs>": {1: 3.0, 2: 45.0}}
    image = importlib.import_module("readme_chart").export("A title", waits, tmp_path)
    figure = ElementTree.fromstring(image).find(".//{*}figure")
    words = {"A title", "seconds (log scale)", "ours, p95", "<theirs>, p95", "2; 45"}
    assert words <= set(figure.itertext())
    assert len(figure.findall("{http://www.w3.org/2000/svg}svg//{*}polyline")) == 2


@pytest.mark.parametrize("api", [(), ("--completions",)])
@pytest.mark.parametrize(("workload", "num_cold"), {"shared": 1, "chat": 8, "rag": 8}.items())
def test_on_kvkeep_warm_requests_hit_and_cold_ones_miss(server, api, workload, num_cold):
    measured = step(server.url, *api, "--workload", workload, "--requests", 12)
    assert measured["summary"]["usage"]["output_tokens"] == 12 * 3
    assert column(measured, "warm") == [False] * num_cold + [True] * (12 - num_cold)
    for request in measured["requests"]:
        counts = request["usage"]
        assert (counts["cached_tokens"] > counts["prompt_tokens"] / 2) == request["warm"]


def test_on_kvkeep_a_working_set_beyond_the_pool_loses_its_hits(serve):
    flags = ("--workload", "rag", "--sweep", "working-set", "--sweep-values", "2,40")
    fits, overflows = measure(serve(*pool(1024)).url, *flags, "--requests", 80)["steps"]
    assert fits["summary"]["warm_cached_share"] > 0.5 > overflows["summary"]["warm_cached_share"]
