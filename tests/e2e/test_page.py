"""The live page, and the names that it and deploy/ expect of a real server."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import pytest
from browser import Browser, Tab
from gate_mock import Gate
from harness import cached, pool, tokens, wait_for

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "src/server/monitor/page"
PAGE_FILES = sorted(f for f in PAGE.iterdir() if f.suffix in (".html", ".css", ".js", ".svg"))
# The page then scrapes ten times a second.
FAST_TIMERS = "{ const real = setTimeout; window.setTimeout = (call, ms) => real(call, ms / 10); }"
SCRAPES = "performance.getEntriesByType('resource').filter(e => e.initiatorType == 'fetch').length"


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


def test_the_page_and_deploy_name_only_metrics_and_labels_that_a_server_exports(serve):
    server = serve("--ram-cache", "16MiB")
    server.complete(tokens(1, 40), 2)
    with Gate(server.url) as gate:
        scrapes = server.get("/metrics")[1] + gate.get("/metrics")[1]
    exported = re.findall(r"^([\w:]+)(\{.*})? \S+$", scrapes, re.M)
    named = set()
    for file in [*PAGE_FILES, *(ROOT / "deploy").iterdir()]:
        text = file.read_text().replace('\\"', '"')
        for name, selector in re.findall(r"\b((?:vllm:|kvkeep_)\w+)(\{.*?})?", text):
            labels = re.findall(r'\b(?:class|state|reason)="\w+"', selector)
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
    assert re.fullmatch(r"[\d.]+ m?s", tab.text("p95"))
    assert re.fullmatch(r"From 1 request\. Background: p50 .* from 1\.", tab.text("ttft-note"))
    assert re.search(r"ram.* of 16 MiB", tab.text("tiers"))
    assert tab.evaluate("document.querySelectorAll('#hits-chart .line').length") == 1
    assert tab.complaints() == []

    size = {"width": 320, "height": 640, "deviceScaleFactor": 1, "mobile": True}
    tab.call("Emulation.setDeviceMetricsOverride", **size)
    assert tab.evaluate("document.documentElement.scrollWidth") == 320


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
