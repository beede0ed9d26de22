"""Servers on loopback, and waiting for what they bring about."""

import json
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PATIENCE = 120


def wait_for(condition):
    """The limit only keeps a failing test from hanging."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


@contextmanager
def receiver(statuses=(), hold=None, headers=None, port=0):
    """A webhook's other end. It answers `statuses` and then 200, once `hold` is set."""
    statuses = list(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.posts.append((self.path, self.headers, json.loads(body)))
            if hold:
                hold.wait(PATIENCE)
            self.send_response(statuses.pop(0) if statuses else 200)
            self.send_header("Location", "/moved")
            for name, value in (headers or {}).items():
                self.send_header(name, value)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    server.posts, server.host = [], f"127.0.0.1:{server.server_port}"
    with serving(server):
        yield server


@contextmanager
def process(arguments, **options):
    """A process that is killed at the end, or if it runs so long that the test must have hung."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, **pipes | options) as running:
        limit = threading.Timer(4 * PATIENCE, running.kill)
        limit.start()
        try:
            yield running
        finally:
            limit.cancel()
            running.kill()


def read_until(watcher, lines, kind, state):
    """Add what a `pdiff watch` prints to `lines`, up to such a notice, and give that."""
    for line in map(json.loads, watcher.stdout):
        lines.append(line)
        if (line["kind"], line["state"]) == (kind, state):
            return line
    raise AssertionError(f"No {state} of {kind} in {lines}: {watcher.stderr.read()}")
