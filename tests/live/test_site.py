"""A site left running: reloads, models that change, health, and parts that stop and start."""

import json
import shutil
import signal
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager
from datetime import datetime
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import pdiff
from commands import command
from launching import free_port
from pdiff.live.site import Site
from pdiff.live.watcher import FunctionSink
from pdiff.model.io import load_model, save_model
from pdiff.recipes.document import yaml_text
from servers import is_listening, process, read_until, receiver, wait_for
from sites import PATIENT, Broker, View

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    return View(tmp_path_factory.mktemp("view"))


@pytest.fixture(autouse=True)
def _prompt_checks(monkeypatch):
    monkeypatch.setattr("pdiff.live.models._SECONDS_BETWEEN_CHECKS", 0.05)


def get(port, path):
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("GET", path)
    with connection.getresponse() as answer:
        return answer.status, answer.read().decode()


def health(port):
    status, body = get(port, "/healthz")
    return status, json.loads(body)["cameras"]


def metric(port, name, **labels):
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    samples = [sample for family in families for sample in family.samples]
    return next((s.value for s in samples if (s.name, s.labels) == (name, labels)), None)


def of(notices, video, kind, state):
    return [n for n in notices if (n["video"], n["kind"], n["state"]) == (video, kind, state)]


def unended(notices):
    ended = {notice["id"] for notice in notices if notice["state"] == "end"}
    return [notice for notice in notices if notice["id"] not in ended]


def bodies(hook):
    return [body for *_, body in hook.posts]


@contextmanager
def running(folder, config):
    """A site in this process. `reload` writes `config` as it is by then."""
    file, notices, port = folder / "site.yaml", [], free_port()
    config |= {"settings": PATIENT | {"sink_timeout": 0.5}, "listen": port}
    file.write_text(yaml_text(config))
    site = Site(file, {"test": FunctionSink(lambda n: notices.append(json.loads(n.to_json())))})

    def reload():
        file.write_text(yaml_text(config))
        site.reload()

    thread = threading.Thread(target=site.run)
    thread.start()
    try:
        wait_for(lambda: is_listening(port) and health(port)[0] == 200)
        yield SimpleNamespace(notices=notices, reload=reload, port=port, loop=site.loop)
    finally:
        site.loop.stop()
        thread.join()
    assert not unended(notices)


def test_a_reload_touches_only_what_changed_and_a_bad_one_nothing(view, tmp_path, capsys):
    def refused(words):
        said = []
        site.reload()
        wait_for(lambda: said.append(capsys.readouterr().err) or "settings stay" in "".join(said))
        assert words in "".join(said)
        assert metric(site.port, "pdiff_reload_succeeded") == 0

    square = View(tmp_path / "square", (160, 160))
    with view.camera() as gate, view.camera() as yard, view.camera() as door, receiver() as hook:
        cameras = {
            name: {"source": camera.url, "model": str(view.model)}
            for name, camera in (("gate", gate), ("yard", yard))
        }
        absent = {"type": "webhook", "url": f"http://127.0.0.1:{free_port()}"}
        config = {"cameras": cameras, "sinks": {"hook": absent}}
        with running(tmp_path, config) as site:
            gate.alarm.set(), yard.alarm.set()
            wait_for(lambda: len(site.notices) == 2)
            connection, good = gate.sent, cameras["gate"]

            cameras["gate"] = good | {"zones": {"z": {"watch": [[0, 0], [999, 0], [0, 99]]}}}
            refused("'z' reaches beyond the 256x144 picture")
            cameras["gate"] = good | {"model": str(square.model)}
            refused("its footage is 1.00:1")
            cameras["gate"], config["listen"] = good, free_port()
            refused("takes a restart")
            assert len(site.notices) == 2

            config["listen"], absent["url"] = site.port, f"http://{hook.host}"
            log = {"type": "json-lines", "path": str(tmp_path / "log")}
            cameras["gate"] = good | {"least_seconds": 1, "sinks": {"log": log}}
            cameras["door"] = cameras.pop("yard") | {"source": door.url}
            site.reload()
            wait_for(lambda: health(site.port) == (200, {"gate": "ok", "door": "ok"}))
            assert metric(site.port, "pdiff_reload_succeeded") == 1
            wait_for(lambda: of(site.notices, "yard", "anomaly", "end"))
            assert [notice["video"] for notice in unended(site.notices)] == ["gate"]

            cameras["gate"] = good
            site.reload()
            wait_for(lambda: "gate/log" not in site.loop.workers)
            gate.alarm.clear()
            wait_for(lambda: bodies(hook) == site.notices and not unended(site.notices))
            assert gate.sent is connection, "it never reconnected"
            assert site.loop.tallies["gate"].unscored == 1, "and never lost its history"
    start, end = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert (end["id"], end["state"]) == (start["id"], "end")


def rewrite(folder, threshold):
    ensemble, metadata = load_model(folder)
    metadata.calibration = metadata.calibration.with_threshold(threshold, 0.8)
    save_model(folder, ensemble, metadata)


def test_a_model_that_changes_on_disk_is_picked_up(view, tmp_path, capsys):
    model = shutil.copytree(view.model, tmp_path / "model")
    usual, said = pdiff.Detector.load(model).threshold, []
    with view.camera() as gate:
        config = {"cameras": {"gate": {"source": gate.url, "model": str(model)}}}
        with running(tmp_path, config) as site:
            gate.alarm.set()
            wait_for(lambda: site.notices)
            connection, whole = gate.sent, (model / "model.json").read_bytes()
            (model / "model.json").write_bytes(whole[:50])
            wait_for(lambda: said.append(capsys.readouterr().err) or "stays" in "".join(said))
            (model / "model.json").write_bytes(whole)
            rewrite(model, 1.01 * usual)
            wait_for(lambda: metric(site.port, "pdiff_threshold", camera="gate") > usual)
            assert len(site.notices) == 1, "the event is still open"
            rewrite(model, 1000 * usual)
            wait_for(lambda: not unended(site.notices))
            assert (gate.sent is connection, site.loop.tallies["gate"].unscored) == (True, 1)

            other = {"footage.size": 32, "footage.fps": 10}
            pdiff.train("frame-difference", view.normal, model, overrides=other, overwrite=True)
            wait_for(lambda: unended(site.notices))
            assert gate.sent is not connection


def test_a_plain_watch_picks_its_model_up_too(view, tmp_path):
    model, port = shutil.copytree(view.model, tmp_path / "model"), free_port()
    usual = pdiff.Detector.load(model).threshold
    rewrite(model, 1000 * usual)
    patience = [f"--{key.replace('_', '-')}={value}" for key, value in PATIENT.items()]
    with view.camera() as gate:
        gate.alarm.set()
        options = "--listen", port, "--snapshots", tmp_path, *patience
        with process(command("watch", model, gate.url, *options), stderr=subprocess.PIPE) as watch:
            wait_for(lambda: is_listening(port) and health(port)[0] == 200)
            changed_at = time.time()
            rewrite(model, usual)
            start = read_until(watch, [], "anomaly", "start")
            assert Path(start["snapshot"]).is_file()
            began, at = (datetime.fromisoformat(start[key]).timestamp() for key in ("began", "at"))
            assert changed_at - 120 < began <= at + 1
            sockets = psutil.Process(watch.pid).net_connections()
            assert [s.laddr.ip for s in sockets if s.status == "LISTEN"] == ["127.0.0.1"]


def test_health_fails_for_a_stuck_scorer_and_a_failing_model_stops_no_other(view, tmp_path):
    other = shutil.copytree(view.model, tmp_path / "other")
    with view.camera() as gate, view.camera() as yard:
        cameras = {
            "gate": {"source": gate.url, "model": str(view.model)},
            "yard": {"source": yard.url, "model": str(other)},
        }
        with running(tmp_path, {"cameras": cameras}) as site:
            stuck, released = threading.Event(), threading.Event()

            def hang_and_fail(*_):
                stuck.set()
                released.wait(120)
                raise pdiff.ModelError("The score is not finite.")

            first, second = site.loop.channels
            second.stream.runtime.pool = hang_and_fail
            wait_for(stuck.is_set)
            first.scored_at -= 1e4
            assert health(site.port) == (503, {"gate": "stalled", "yard": "ok"})
            released.set()
            wait_for(lambda: health(site.port) == (503, {"gate": "ok", "yard": "given up"}))
            wait_for(lambda: of(site.notices, "yard", "lost", "start"))
            assert metric(site.port, "pdiff_camera_healthy", camera="yard") == 0
            assert metric(site.port, "pdiff_frames_total", camera="gate", outcome="scored") > 0
            assert get(site.port, "/")[0] == 404

            del second.stream.runtime.pool
            site.reload()
            wait_for(lambda: health(site.port)[0] == 200)


def test_twelve_cameras_lose_no_incident_as_each_part_is_stopped_and_restarted(tmp_path):
    sizes = [(256, 144), (192, 144), (160, 200)]
    views = {f"camera{n}": View(tmp_path / str(n), sizes[n % 3], street=n) for n in range(12)}
    port, hook_port, printed, posted = free_port(), free_port(), [], []

    @contextmanager
    def webhook():
        with receiver(port=hook_port) as hook:
            hook.posts = posted
            yield

    @contextmanager
    def watch():
        with process(command("watch", "--config", tmp_path / "site.yaml")) as watching:
            reader = threading.Thread(
                target=printed.extend, args=[map(json.loads, watching.stdout)]
            )
            reader.start()
            wait_for(lambda: is_listening(port) and health(port)[0] == 200)
            yield watching
            reader.join()

    def begin_incidents():
        for camera in cameras.values():
            camera.alarm.set()
        wait_for(lambda: {n["video"] for n in unended(printed) if "box" in n} == set(views))

    def end_incidents():
        for camera in cameras.values():
            camera.alarm.clear()
        wait_for(lambda: not unended(printed))

    def missing(notices):
        return {(n["id"], n["state"]) for n in printed} - {(n["id"], n["state"]) for n in notices}

    def published():
        return [json.loads(body) for topic, body in heard.all if topic.endswith("/events")]

    def is_all_delivered():
        return not missing(published()) and not missing(body for *_, body in posted)

    with ExitStack() as stack:
        cameras = {name: stack.enter_context(view.camera()) for name, view in views.items()}
        broker = stack.enter_context(Broker(tmp_path))
        heard = stack.enter_context(broker.subscriber())
        config = {
            "listen": port,
            "settings": PATIENT | {"sink_timeout": 2},
            "sinks": {
                "broker": {"type": "mqtt", "url": broker.url},
                "hook": {"type": "webhook", "url": f"http://127.0.0.1:{hook_port}"},
                "clips": {"type": "clip", "folder": "saved"},
                "snapshots": {"type": "snapshot", "folder": "saved"},
            },
            "cameras": {
                name: {"source": cameras[name].url, "model": str(view.model)}
                for name, view in views.items()
            },
        }
        (tmp_path / "site.yaml").write_text(yaml_text(config))

        with watch() as first:
            with webhook():
                begin_incidents()
                wait_for(is_all_delivered)
            # They end with the webhook and the broker away, and one camera dies during its own.
            broker.stop()
            dead = cameras["camera4"]
            dead.__exit__()
            wait_for(lambda: health(port)[1]["camera4"] == "lost")
            assert health(port)[0] == 503
            cameras["camera4"] = stack.enter_context(views["camera4"].camera(dead.server_port))
            raised = 1.01 * metric(port, "pdiff_threshold", camera="camera0")
            config["cameras"]["camera0"]["threshold"] = raised
            (tmp_path / "site.yaml").write_text(yaml_text(config))
            first.send_signal(signal.SIGHUP)
            wait_for(lambda: metric(port, "pdiff_threshold", camera="camera0") == raised)
            end_incidents()
            assert metric(port, "pdiff_notices_waiting", sink="broker") >= 12
            broker.start()
            with webhook():
                wait_for(is_all_delivered)
            # The watch is stopped during the next ones, with both away again.
            broker.stop()
            begin_incidents()
            first.terminate()
            assert first.wait() == 0
        assert not unended(printed)
        assert len(missing(published())) >= 24
        for notice in (notice for notice in printed if notice["kind"] == "anomaly"):
            assert Path(notice["snapshot"]).is_file()
            assert pdiff.Video("", Path(notice["clip"])).probe().frames > 0

        broker.start()
        stack.enter_context(webhook())
        with watch() as second:  # This one is killed during its incidents.
            begin_incidents()
            wait_for(is_all_delivered)
            second.kill()
        assert len(unended(printed)) >= 12
        wait_for(lambda: heard.latest["pdiff/status"] == b"offline")

        for camera in cameras.values():
            camera.alarm.clear()
        with watch() as third:
            wait_for(lambda: not unended(printed) and is_all_delivered())
            wait_for(lambda: {heard.latest[f"pdiff/{name}/anomaly"] for name in views} == {b"OFF"})
            assert heard.latest["pdiff/status"] == b"online"
            third.terminate()
            assert third.wait() == 0

    for notices in (published(), [body for *_, body in posted]):
        assert not unended(notices)
        for name in views:
            assert len({notice["id"] for notice in of(notices, name, "anomaly", "start")}) >= 3
        assert of(notices, "camera4", "lost", "end")
