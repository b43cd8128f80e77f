"""Drives headless Chromium through its DevTools pipe. It can resolve no name, only 127.0.0.1."""

import itertools
import json
import subprocess

from harness import PATIENCE_S, wait_for

FLAGS = (
    "--headless",
    "--no-sandbox",  # Chromium does not start as root without it.
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-background-timer-throttling",  # A hidden page must stop its own work.
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
)


class Browser:
    def __init__(self, profile):
        # Chromium reads commands from descriptor 3, and answers on 4.
        launch = 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1'
        command = ["sh", "-c", launch, "sh", *FLAGS, f"--user-data-dir={profile}"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.ids = itertools.count()
        self.unread = b""
        self.events = []

    def close(self):
        self.process.communicate(timeout=PATIENCE_S)  # It exits when its pipe closes.

    def _read(self):
        while b"\0" not in self.unread:
            more = self.process.stdout.read1()
            assert more, "Chromium has gone"
            self.unread += more
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    def call(self, method, session=None, **params):
        message = {"id": next(self.ids), "method": method, "params": params}
        message |= {"sessionId": session} if session else {}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        self.process.stdin.flush()
        while (reply := self._read()).get("id") != message["id"]:
            self.events.append(reply)
        assert "error" not in reply, reply
        return reply["result"]


class Tab:
    """A new tab, in front of the others. `prelude` is a script to run before the page's own."""

    def __init__(self, browser, url, prelude=""):
        self.browser = browser
        self.id = browser.call("Target.createTarget", url="about:blank")["targetId"]
        attached = browser.call("Target.attachToTarget", targetId=self.id, flatten=True)
        self.session = attached["sessionId"]
        self.call("Log.enable")
        self.call("Runtime.enable")
        self.call("Page.enable")
        self.call("Page.addScriptToEvaluateOnNewDocument", source=prelude)
        loader = self.call("Page.navigate", url=url)["loaderId"]
        # A script that is sent before the page has replaced the blank one would be lost.
        wait_for(lambda: self._has_navigated(loader))

    def _has_navigated(self, loader):
        self.browser.call("Browser.getVersion")  # Collects events.
        frames = (event["params"].get("frame", {}) for event in self.browser.events)
        return any(frame.get("loaderId") == loader for frame in frames)

    def close(self):
        self.browser.call("Target.closeTarget", targetId=self.id)

    def call(self, method, **params):
        return self.browser.call(method, self.session, **params)

    def evaluate(self, script):
        reply = self.call(
            "Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def text(self, element_id):
        return self.evaluate(f"document.getElementById('{element_id}')?.textContent")

    def wait_for_text(self, element_id, text):
        wait_for(lambda: self.text(element_id) == text)

    def complaints(self):
        """Uncaught exceptions, failed loads and breaches of the Content-Security-Policy."""
        return [
            event
            for event in self.browser.events
            if event.get("sessionId") == self.session
            and event["method"] in ("Runtime.exceptionThrown", "Log.entryAdded")
        ]
