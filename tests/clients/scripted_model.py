"""Stands between an agent and the scripted server. It passes requests and replies on unchanged, and
keeps them. Before each, it tells the model what to say."""

import importlib.util
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer

from harness import Call
from markdown_pages import ROOT
from page_settings import PORT

# OpenAI's SDK has taken that module's name.
_spec = importlib.util.spec_from_file_location("e2e_agents", ROOT / "tests/e2e/agents.py")
_spec.loader.exec_module(_agents := importlib.util.module_from_spec(_spec))
ScriptedServer = _agents.ScriptedServer


@dataclass
class Exchange:
    request: dict
    status: int
    reply: str

    @property
    def overflowed(self):
        return "prompt is too long" in self.reply

    @property
    def tokens(self):
        """Those of the prompt, those of it that hit, and those of the reply."""
        usage = {}
        for line in self.reply.splitlines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                usage |= event.get("response", event.get("message", event)).get("usage") or {}
        prompt, reply = usage["input_tokens"], usage["output_tokens"]
        if (hits := usage.get("cache_read_input_tokens")) is not None:
            return prompt + hits, hits, reply
        return prompt, usage["input_tokens_details"]["cached_tokens"], reply


class Relay(BaseHTTPRequestHandler):
    def do_POST(self):
        model = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(body)
        generates = self.path.partition("?")[0] in ("/v1/messages", "/v1/responses")
        # A reply for a request that is refused would be left over for the next.
        if generates and model.upstream.send("/v1/cache/explain", body).result()[0] == 200:
            model.upstream.say(model.answer(request))
        status, reply = self.relay(body)
        if generates:
            model.exchanges.append(Exchange(request, status, reply))

    def relay(self, body=None):
        call = Call(self.server.upstream.address, self.command, self.path, body, self.headers)
        response = call.connection.getresponse()
        reply = response.read()
        call.close()
        self.send_response(response.status)
        self.send_header("Content-Type", response.getheader("Content-Type"))
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)
        return response.status, reply.decode()

    do_GET = do_HEAD = relay  # noqa: N815

    def log_message(self, *_):
        pass


class ScriptedModel(HTTPServer):
    """`answer` gives the model's text for a request. It serves one request at a time."""

    def __init__(self, upstream, answer):
        super().__init__(("127.0.0.1", PORT), Relay)
        self.upstream, self.answer, self.exchanges = upstream, answer, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
