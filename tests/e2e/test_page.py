"""The live page, and the names that it and deploy/ expect of a real server, gate and store."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import pytest
from browser import Browser, Tab
from gate_mock import READABLE, Gate
from harness import COMPLETIONS, GREEDY, RUNNING, cached, pool, tokens, wait_for

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "src/server/monitor/page"
PAGE_FILES = sorted(f for f in PAGE.iterdir() if f.suffix in (".html", ".css", ".js", ".svg"))
# The page then scrapes ten times a second.
FAST_TIMERS = "{ const real = setTimeout; window.setTimeout = (call, ms) => real(call, ms / 10); }"
SCRAPES = "performance.getEntriesByType('resource').filter(e => e.initiatorType == 'fetch').length"
TIME = r"[\d.]+ m?s"
HEADINGS = """[...document.querySelectorAll("section:not([hidden]) h2")].map(
    (h) => (h.querySelector("span:not([hidden])") ?? h.firstChild).textContent.trim())"""
REQUEST_PANELS = [
    "KV memory",
    "Interactive time to first token",
    "Requests",
    "Interactive queue time",
    "Prompt tokens found in the cache",
    "Why requests missed",
    "Interactive token gaps",
    "Failures",
]


def rows(tab, table):
    """Each reason's figures: lately, and since the start."""
    found = tab.evaluate(f"""[...document.querySelectorAll("#{table} tr")].slice(1).map(
        (row) => [...row.cells].map((cell) => cell.firstChild.textContent))""")
    return {reason: figures for reason, *figures in found}


def fits_a_phone(tab):
    size = {"width": 320, "height": 640, "deviceScaleFactor": 1, "mobile": True}
    tab.call("Emulation.setDeviceMetricsOverride", **size)
    return tab.evaluate("document.documentElement.scrollWidth") == 320


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with contextlib.closing(Browser(tmp_path_factory.mktemp("profile"))) as shared:
        yield shared


@pytest.fixture
def visit(browser):
    """Opens a server's page in a tab, and waits for its first figures."""
    with contextlib.ExitStack() as tabs:

        def open_tab(server):
            tab = tabs.enter_context(contextlib.closing(Tab(browser, server.url, FAST_TIMERS)))
            wait_for(lambda: tab.text("model"))
            return tab

        yield open_tab


def test_the_files_are_served_whole_without_a_key_and_under_a_strict_policy(serve):
    server = serve("--api-key", "secret")
    assert server.get("/v1/models")[0] == 401
    types = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
    for file in PAGE_FILES:
        path = "/" if file.name == "index.html" else f"/page/{file.name}"
        with contextlib.closing(server.call("GET", path)) as call:
            response = call.connection.getresponse()
            assert (response.status, response.read()) == (200, file.read_bytes())
        assert response.headers.get_content_type() == types.get(file.suffix, "image/svg+xml")
        directives = [d.split() for d in response.headers["Content-Security-Policy"].split(";")]
        assert ["default-src", "'none'"] in directives
        assert {word for d in directives for word in d[1:]} == {"'none'", "'self'", "'script'"}
    assert server.get("/page/page_routes.cc")[0] == 404


def test_every_url_is_relative_so_that_a_path_prefix_works():
    text = "".join(file.read_text() for file in PAGE_FILES)
    urls = re.findall(r'(?:href=|src=|from |fetch\()"(.*?)"', text)
    assert "metrics" in urls
    assert [url for url in urls if url.startswith("/") or ":" in url] == []


def test_the_page_and_deploy_name_only_metrics_and_labels_that_are_exported(serve, start_store):
    server = serve("--ram-cache", "16MiB")
    server.complete(tokens(1, 40), 2)
    store = start_store("--ram-cache", "16MiB")
    with Gate(server.url, "--store-socket", store.socket) as gate:
        scrapes = "".join(program.get("/metrics")[1] for program in (server, gate, store))
    exported = re.findall(r"^([\w:]+)(\{.*})? \S+$", scrapes, re.M)
    named = set()
    for file in [*PAGE_FILES, *(ROOT / "deploy").glob("*.*"), *ROOT.glob("deploy/helm/*/*.yaml")]:
        text = file.read_text().replace('\\"', '"')
        for name, selector in re.findall(r"\b((?:vllm:|kvkeep_)\w+)(\{.*?})?", text):
            labels = re.findall(r'\b(?:class|state|reason|call|outcome)="\w+"', selector)
            named |= {(name, label) for label in ["", *labels]}
    assert ("kvkeep_kv_cache_bytes", 'state="held"') in named
    assert {
        (name, label)
        for name, label in named
        if not any(name == found and label in labels for found, labels in exported)
    } == set()


def test_the_page_shows_what_the_server_did(serve, visit):
    name = '<b id="bold">a\\n "b"} 1\n</b>é'
    flags = ("--ram-cache", "16MiB", "--admission-watermark", 0.75, "--served-model-name", name)
    server = serve(*pool(2048), *flags)
    tab = visit(server)
    assert (tab.text("model"), tab.text("bold")) == (name, None)
    assert (tab.text("state"), tab.text("free")) == ("No requests yet", "1 MiB")
    assert tab.text("hit-rate") == tab.text("p50") == ""
    assert "75%" in tab.text("watermark")

    assert cached(server.complete(tokens(1, 100), 1)) == 0
    assert cached(server.complete(tokens(1, 100), 1, priority=1)) == 96
    wait_for(lambda: "2 finished" in tab.text("requests-note"))
    assert (tab.text("state"), tab.text("hit-rate")) == ("Live", "48%")
    assert (tab.text("held"), tab.text("cached")) == ("0 B", "48 KiB")
    assert re.fullmatch(TIME, tab.text("p95"))
    assert re.fullmatch(r"From 1 request\. Background: p50 .* from 1\.", tab.text("ttft-note"))
    assert re.search(r"ram.* of 16 MiB", tab.text("tiers"))
    assert tab.evaluate("document.querySelectorAll('#hits-chart .line').length") == 1
    assert tab.complaints() == []


def test_the_page_says_why_requests_missed_waited_and_failed(serve, visit, endless_model):
    flags = "--max-num-seqs", 1, "--max-queue-time", "200ms"
    server = serve(*flags, model=endless_model)
    tab = visit(server)
    assert tab.evaluate(HEADINGS) == [*REQUEST_PANELS, "Memory by tier"]
    assert (rows(tab, "misses"), rows(tab, "failures")) == ({}, {})
    assert tab.text("queue-p50") == tab.text("gaps-p50") == ""

    server.complete(tokens(1, 160), 5)
    server.complete(tokens(1, 120) + tokens(2, 32), 3, priority=1)
    wait_for(lambda: "2 finished" in tab.text("requests-note"))
    assert rows(tab, "misses") == {"never seen": ["80%", "80%"], "diverged": ["20%", "20%"]}
    assert tab.text("misses-note") == "200 prompt tokens missed since the start."
    assert re.fullmatch(r"From 4 gaps\. Background: .* from 2\.", tab.text("gaps-note"))
    assert re.fullmatch(r"From 1 request\. Background: .* from 1\.", tab.text("queue-note"))
    assert all(re.fullmatch(TIME, tab.text(name)) for name in ("gaps-p95", "queue-p95"))

    endless = server.send(COMPLETIONS, GREEDY | {"prompt": "Hi", "max_tokens": 30000})
    server.wait_for_metrics(lambda found: found[RUNNING] == 1)
    server.refusal(COMPLETIONS, {"prompt": "Hi"}, 429)
    endless.close()
    failures = {
        "abandoned by the client": ["1", "1"],
        "refused with 429: queue timeout": ["1", "1"],
    }
    wait_for(lambda: rows(tab, "failures") == failures)
    assert tab.complaints() == []
    assert fits_a_phone(tab)


def test_a_gates_page_is_by_class_and_tells_of_its_engine(serve, visit):
    server = serve()
    with Gate(server.url) as gate:
        gate.wait_until(READABLE, 1)
        tab = visit(gate)
        assert (tab.text("model"), tab.evaluate(HEADINGS)) == ("gate", REQUEST_PANELS)
        body = GREEDY | {"prompt": tokens(1, 100), "stream_options": {"include_usage": True}}
        for priority in (0, 0, 1):
            gate.stream(COMPLETIONS, max_tokens=4, priority=priority, **body)
        counts = "2 interactive finished, 1 background finished"
        wait_for(lambda: counts in tab.text("requests-note") and tab.text("hit-rate") == "64%")
        for name in ("ttft-note", "queue-note"):
            assert re.fullmatch(r"From 2 requests\. Background: .* from 1\.", tab.text(name))
        assert re.fullmatch(TIME, tab.text("gaps-p50"))
        assert "never seen" in rows(tab, "misses")
        assert ("88%" in tab.text("watermark"), tab.text("faults")) == (True, "")

        server.kill()
        gate.refusal(COMPLETIONS, {"prompt": "Hi"}, 502)
        wait_for(lambda: rows(tab, "failures") == {"engine: no answer": ["1", "1"]})
        tab.wait_for_text("faults", "The engine's KV usage cannot be read.")
        assert (tab.text("usage"), tab.complaints()) == ("", [])
        assert fits_a_phone(tab)


def test_a_stores_page_has_its_engines_hits_misses_and_tiers(start_store, connect, visit):
    tab = visit(start_store("--ram-cache", "16MiB"))
    assert (tab.text("model"), tab.text("state")) == ("store", "No requests yet")
    assert tab.evaluate(HEADINGS) == [
        "Engines",
        "Time of a read",
        "Keys found by look-ups",
        "Why requests missed",
        "Time of a write, with its queue time",
        "Failures",
        "Memory by tier",
    ]
    client = connect()
    client.put(list("abc"))
    client.lookup(list("abcd")).result()
    client.get(["a"])
    wait_for(lambda: tab.text("reads-note").startswith("From 1 call. Look-ups: p50"))
    assert (tab.text("state"), tab.text("clients"), tab.text("hit-rate")) == ("Live", "1", "75%")
    assert rows(tab, "misses") == {"absent": ["100%", "100%"]}
    assert re.fullmatch(TIME, tab.text("writes-p95"))
    assert re.match(r"ram.* of 16 MiB1 block brought back", tab.text("tiers"))
    assert tab.complaints() == []
    assert fits_a_phone(tab)


def test_the_page_outlives_a_restart(serve, visit):
    server = serve()
    server.complete(tokens(1, 100), 1)
    tab = visit(server)
    assert (tab.text("state"), tab.text("notice")) == ("Live", "")
    server.stop()
    tab.wait_for_text("state", "Server unreachable")
    assert "The figures are from" in tab.text("notice")
    serve("--port", server.address[1])
    tab.wait_for_text("state", "No requests yet")
    assert "restarted" in tab.text("notice")
    assert "0 finished" in tab.text("requests-note")


def test_a_hidden_page_does_not_scrape(server, visit):
    behind, front = visit(server), visit(server)
    wait_for(lambda: behind.evaluate("document.hidden"))
    before, start = behind.evaluate(SCRAPES), front.evaluate(SCRAPES)
    wait_for(lambda: front.evaluate(SCRAPES) >= start + 3)
    assert behind.evaluate(SCRAPES) <= before + 1  # One may have been in flight.
    behind.call("Page.bringToFront")
    wait_for(lambda: behind.evaluate(SCRAPES) >= before + 2)


def test_percentiles_cover_the_last_minute_and_never_span_a_reset(server, visit):
    tab = visit(server)

    def recent(*readings):
        """Each reading is a time, and cumulative counts up to 1 s, 3 s and infinity."""
        return tab.evaluate(f"""import("./page/history.js").then(({{ History }}) => {{
            const history = new History();
            for (const [time, ...counts] of {json.dumps(readings)}) {{
              const all = [1, 3, Infinity].map((bound, i) => ({{ bound, count: counts[i] }}));
              history.add({{ totals: {{ finished: counts[2] }}, ttft: {{ all }} }}, time);
            }}
            return history.samples.at(-1).recent.ttft.all;
        }})""")

    expected = {
        "count": 100,
        "p50": {"seconds": 0.625, "beyond": False},
        "p95": {"seconds": 2.875, "beyond": False},
        "p99": {"seconds": 3, "beyond": True},
    }
    assert recent((0, 0, 0, 0), (10, 0, 0, 900), (70, 80, 96, 1000)) == expected
    assert recent((0, 500, 500, 500), (1, 2, 2, 2), (2, 82, 98, 102)) == expected
    assert recent((0, 0, 0, 0), (1, 5, 5, 5), (62, 5, 5, 5)) == {"count": 0}
