"""Makes the README's picture of the live page: a real server under a real load, in Chromium.

PYTHONPATH=tests/e2e .toolchain/env/bin/python tests/manual/screenshot.py MODEL.gguf
"""

import base64
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from browser import Browser, Tab
from harness import PROGRAM, Server

PICTURE = Path(__file__).resolve().parents[2] / "docs/live-page.webp"
SECONDS = 115  # The charts are then two minutes wide, and nearly full.
WIDTH = 1180

# The chats outgrow the pool and the RAM tier, so that every tier has work.
SERVER_FLAGS = (
    "--served-model-name SmolLM2-135M-Instruct --threads 1 --kv-cache-memory 64MiB "
    "--ram-cache 64MiB --disk-cache kv --disk-cache-size 1GiB"
)
LOADS = (
    "--workload chat --working-set 12 --turns 8 --rate 0.6 --prefix-tokens 256 --output-tokens 24",
    "--workload rag --working-set 4 --concurrency 3 --prefix-tokens 640 "
    '--extra-body {"priority":1}',
)


def capture(tab):
    size = {"width": WIDTH, "deviceScaleFactor": 1, "mobile": False}
    tab.call("Emulation.setDeviceMetricsOverride", height=400, **size)
    time.sleep(SECONDS)
    height = tab.evaluate("document.documentElement.scrollHeight")
    tab.call("Emulation.setDeviceMetricsOverride", height=height, **size)
    return base64.b64decode(tab.call("Page.captureScreenshot", format="webp", quality=90)["data"])


def main(model):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(
            Server(*SERVER_FLAGS.split(), model=model, defaults=(), home=folder / "home")
        )
        browser = stack.enter_context(contextlib.closing(Browser(folder / "profile")))
        for load in LOADS:
            command = [PROGRAM, "bench", server.url, "--requests", "10000", *load.split()]
            bench = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
            stack.callback(bench.kill)
        PICTURE.write_bytes(capture(Tab(browser, server.url)))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
