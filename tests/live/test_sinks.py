import logging
import threading
import time
from base64 import b64encode
from dataclasses import replace

import pytest

import pdiff
from launching import free_port
from pdiff.live.delivery import SinkWorker, drain
from pdiff_plugins.sinks import JsonLines, Webhook
from servers import PATIENCE, receiver, wait_for

NOTICE = pdiff.Notice("lost", "start", "id", "now", "gate", 0)


class Function(pdiff.Sink):
    def __init__(self, function):
        super().__init__()
        self._function = function

    def send(self, notice):
        self._function(notice)


def webhook(url, **options):
    return Webhook(Webhook.Options(url=url, timeout=PATIENCE, **options))


def worker_with(count, sink):
    worker = SinkWorker(sink)
    for number in range(count):
        worker.send(replace(NOTICE, id=str(number)))
    return worker


@pytest.fixture
def waits(monkeypatch):
    """The waits between retries, which are noted and skipped."""
    noted = []
    clock = type("", (), {"sleep": noted.append})
    monkeypatch.setattr("pdiff_plugins.sinks.time", clock)
    return noted


def test_a_webhook_logs_in_and_outlasts_a_long_run_of_errors(waits):
    with receiver([503, 500, 408] * 4) as server:
        webhook(f"http://me:p%40ss@{server.host}/hook?k=1").send(NOTICE)
    assert [path for path, *_ in server.posts] == ["/hook?k=1"] * 13
    assert server.posts[-1][1]["Authorization"] == f"Basic {b64encode(b'me:p@ss').decode()}"
    assert waits[:3] == [0.5, 1, 2]
    assert max(waits) == 10


@pytest.mark.parametrize(
    ("header", "expected"), [("7", [7, 7]), ("soon", [0.5]), ("86400", [60, 60])]
)
def test_a_webhook_waits_as_long_as_it_is_asked_to_up_to_a_minute(waits, header, expected):
    with receiver([429, 429], headers={"Retry-After": header}) as server:
        webhook(f"http://{server.host}/").send(NOTICE)
    assert (len(server.posts), waits) == (3, expected)


def test_notices_wait_in_order_for_an_absent_receiver(capsys, caplog):
    port, said = free_port(), []
    with caplog.at_level(logging.INFO):
        worker = worker_with(5, webhook(f"http://127.0.0.1:{port}/SECRET"))
        wait_for(lambda: said.append(capsys.readouterr().err) or "refused" in "".join(said))
        with receiver(port=port) as server:
            assert drain([worker], lambda: PATIENCE) == 0
    assert [body["id"] for *_, body in server.posts] == list("01234")
    assert "SECRET" not in "".join(said) + caplog.text


@pytest.mark.parametrize(
    ("statuses", "posts"), [([302], 1), ([307], 1), ([404], 1), ([500] * 9, 3)]
)
def test_a_refusal_is_reported_without_the_url(waits, statuses, posts):
    failure = pytest.raises(pdiff.PdiffError, match=str(statuses[0]))
    with receiver(statuses) as server, failure as caught:
        webhook(f"http://{server.host}/SECRET", retries=2).send(NOTICE)
    assert len(server.posts) == posts
    assert "SECRET" not in str(caught.value)


def test_a_malformed_header_is_not_quoted():
    with receiver() as server, pytest.raises(pdiff.PdiffError, match="header") as caught:
        webhook(f"http://{server.host}/", headers={"X-Key": "SECRET\n"}).send(NOTICE)
    assert "SECRET" not in str(caught.value)


def test_a_webhook_goes_through_the_proxy_unless_it_is_exempt(monkeypatch):
    with receiver() as proxy, receiver() as server:
        monkeypatch.setenv("http_proxy", f"http://me:pw@{proxy.host}")
        for exempt in ("", "127.0.0.1"):
            monkeypatch.setenv("no_proxy", exempt)
            webhook(f"http://{server.host}/hook").send(NOTICE)
    ((path, headers, _),) = proxy.posts
    assert path == f"http://{server.host}/hook"
    assert headers["Proxy-Authorization"] == f"Basic {b64encode(b'me:pw').decode()}"
    assert len(server.posts) == 1


def test_a_slow_sink_is_waited_for_as_long_as_it_makes_progress(monkeypatch):
    now, taken, go = [0.0], [], threading.Event()
    monkeypatch.setattr("pdiff.live.delivery.time", type("", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr("pdiff.live.delivery._SECONDS_BEFORE_COMPLAINING", 0)

    def slowly(notice):
        go.wait(PATIENCE)
        now[0] += 9
        time.sleep(0.01)
        taken.append(notice)

    assert drain([worker_with(42, Function(slowly))], lambda: go.set() or 10) == 0
    assert len(taken) == 42


def test_what_a_sink_never_took_is_counted(monkeypatch, capsys):
    monkeypatch.setattr("pdiff.live.delivery._MOST_NOTICES", 4)
    release = threading.Event()
    stuck = worker_with(6, Function(lambda _: release.wait(PATIENCE)))
    assert drain([stuck], lambda: 0.01) == 6
    release.set()
    assert drain([worker_with(3, Function(lambda _: 1 / 0))], lambda: PATIENCE) == 3
    said = capsys.readouterr().err
    assert "is full" in said
    assert "missed 6 notices" in said


def test_a_token_alone_is_a_user_with_no_password():
    with receiver() as server:
        webhook(f"http://token@{server.host}/").send(NOTICE)
    assert server.posts[0][1]["Authorization"] == f"Basic {b64encode(b'token:').decode()}"


def test_lines_go_to_a_file_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    JsonLines(JsonLines.Options(path="~/events.jsonl")).send(NOTICE)
    assert (tmp_path / "home/events.jsonl").read_text() == NOTICE.to_json() + "\n"
