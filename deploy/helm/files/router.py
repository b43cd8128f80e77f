"""vllm-router 0.1.17, set up for kvkeep's replicas. It takes that program's flags.

The chart and run_fleet.py both start it. docs/internals/fleet.md gives the reason for each setting.
"""

import hmac
import http.server
import importlib.metadata
import os
import signal
import sys
import threading

VERSION = "0.1.17"
DEFAULTS = [
    "--policy=kv_aware",
    # Costs are in tokens. At 0 a tie goes to the first replica, which then gets every new chat.
    "--router-temperature=64",
    "--worker-startup-check-interval=1",
    # Out within a second of a stop, and back within a second of a start.
    "--health-check-interval-secs=1",
    "--health-failure-threshold=1",
    "--health-success-threshold=1",
    "--disable-circuit-breaker",
]


def start_key_check(key: str) -> str:
    """Returns a URL that answers 200 to that key alone, for as long as this process lives."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            sent = self.headers.get("Authorization", "").encode()
            self.send_response(200 if hmac.compare_digest(sent, f"Bearer {key}".encode()) else 401)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 1024  # The router takes one failed check for a wrong key, for good.

    with Server(("127.0.0.1", 0), Handler) as server:
        ends_with_parent, kept_open = os.pipe()
        # A thread would not do: the router never lets go of Python's lock.
        if os.fork() == 0:
            os.close(kept_open)
            threading.Thread(target=server.serve_forever, daemon=True).start()
            os.read(ends_with_parent, 1)
            os._exit(0)
        return f"http://127.0.0.1:{server.server_port}/"


def main() -> None:
    # While the router waits for a replica it has no handler of its own, and Python's cannot run.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        found = importlib.metadata.version("vllm-router")
    except importlib.metadata.PackageNotFoundError:
        found = "none"
    if found != VERSION:
        sys.exit(f"Run: {sys.executable} -m pip install vllm-router=={VERSION} (it has {found})")
    from vllm_router.launch_router import launch_router, parse_router_args

    # It calls only replicas and the key check, and no proxy may see their keys.
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    options = parse_router_args([*DEFAULTS, "--log-level=warning", *sys.argv[1:]])
    options.log_level = options.log_level.replace("warning", "warn")  # Its own word is ignored.
    # The router lends its key to whoever calls, so it may have one only if callers must send it.
    if options.api_key:
        sys.exit("Give the key in KVKEEP_API_KEY, and not in --api-key")
    if key := os.environ.get("KVKEEP_API_KEY"):
        options.api_key = key
        options.api_key_validation_urls = [start_key_check(key)]
    launch_router(options)


if __name__ == "__main__":
    main()
