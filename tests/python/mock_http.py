"""A local HTTP server for tests."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(respond, sent=lambda path, size_bytes: None, asked=lambda headers: None):
    """Yields the server's URL. `respond(path)` gives (status, headers, body), of which a
    request may ask for the end. `sent` is told of each body, and `asked` of each request."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked(self.headers)
            status, headers, body = respond(self.path)
            if status == 200 and (
                wanted := re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or "")
            ):
                start = int(wanted[1])
                headers |= {"Content-Range": f"bytes {start}-{len(body) - 1}/{len(body)}"}
                status, body = 206, body[start:]
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                sent(self.path, len(body))
                self.wfile.write(body)

        do_HEAD = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
