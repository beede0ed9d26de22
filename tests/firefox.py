"""The stock Firefox, driven over WebDriver BiDi. Playwright drives only its own builds of it."""

import json
import subprocess
from base64 import b64decode
from contextlib import contextmanager

from websockets.sync.client import connect

from launching import free_port
from servers import PATIENCE, is_listening, process, wait_for


@contextmanager
def firefox(program, profile):
    """It has no network: its proxy is a closed port on loopback."""
    nowhere = {"type": 1, "socks": "127.0.0.1", "socks_port": free_port()}
    nowhere |= {"socks5_remote_dns": True, "allow_bypass": False, "failover_direct": False}
    lines = (f'user_pref("network.proxy.{k}", {json.dumps(v)});\n' for k, v in nowhere.items())
    (profile / "user.js").write_text("".join(lines))
    port = free_port()
    options = "--headless", "--no-remote", "--profile", profile, f"--remote-debugging-port={port}"
    with process([program, *options], stderr=subprocess.DEVNULL) as running:
        wait_for(lambda: is_listening(port) or running.poll() is not None)
        with connect(f"ws://127.0.0.1:{port}/session", max_size=None, proxy=None) as socket:
            browser = Browser(socket)
            yield browser
            browser.call("browser.close")
        running.wait(PATIENCE)


class Browser:
    def __init__(self, socket):
        self._socket = socket
        self.call("session.new", capabilities={})

    def call(self, method, **parameters):
        self._socket.send(json.dumps({"id": 1, "method": method, "params": parameters}))
        answer = json.loads(self._socket.recv(PATIENCE))
        assert answer["type"] == "success", answer
        return answer["result"]

    def new_page(self, viewport):
        return Page(self, viewport)


class Page:
    """A few of the methods of Playwright's pages. Each has storage of its own."""

    def __init__(self, browser, viewport):
        self._browser, self.mouse = browser, self
        user = browser.call("browser.createUserContext")
        self._context = browser.call("browsingContext.create", type="tab", **user)["context"]
        self._call("setViewport", viewport=viewport)

    def _call(self, method, **parameters):
        return self._browser.call(f"browsingContext.{method}", context=self._context, **parameters)

    def goto(self, url):
        self._call("navigate", url=url, wait="complete")

    def reload(self):
        self._call("reload", wait="complete")

    def close(self):
        self._call("close")

    def evaluate(self, expression):
        done = self._browser.call(
            "script.evaluate",
            expression=f"JSON.stringify(({expression}) ?? null)",
            target={"context": self._context},
            awaitPromise=False,
        )
        assert done["type"] == "success", done
        return json.loads(done["result"]["value"])

    def wait_for_function(self, expression):
        wait_for(lambda: self.evaluate(expression))

    def click(self, x, y):
        steps = [{"type": "pointerMove", "x": round(x), "y": round(y)}]
        steps += [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        mouse = {"type": "pointer", "id": "mouse", "actions": steps}
        self._browser.call("input.performActions", context=self._context, actions=[mouse])

    def screenshot(self, full_page=False):
        origin = "document" if full_page else "viewport"
        return b64decode(self._call("captureScreenshot", origin=origin)["data"])
