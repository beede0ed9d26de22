"""The MQTT sink, against mosquitto."""

import json
import shutil
import socket
import subprocess
from contextlib import closing
from dataclasses import replace

import pytest

import pdiff
from pdiff.live.delivery import SinkWorker, drain
from pdiff_plugins.mqtt import Mqtt
from servers import PATIENCE, wait_for
from sites import Broker

START = pdiff.Notice("anomaly", "start", "one", "now", "gate", 0, picture=b"\xff\xd8")
END = replace(START, state="end", end=1)


def mqtt(url, **options):
    return closing(Mqtt(Mqtt.Options(url=url, **options)))


def becomes(heard, topic, payload):
    wait_for(lambda: heard.latest.get(topic) == payload)


def notices_in(heard):
    return [json.loads(payload) for topic, payload in heard.all if topic.endswith("/events")]


def is_said(capsys, words):
    said = []
    wait_for(lambda: said.append(capsys.readouterr().err) or words in "".join(said))
    return "".join(said)


def test_home_assistant_is_told_of_topics_that_follow_events(tmp_path):
    with Broker(tmp_path) as broker, broker.subscriber() as heard:
        with mqtt(broker.url) as sink:
            sink.add_source("gate", 0)
            sink.send(START)
            wait_for(lambda: notices_in(heard))
            anomaly, fault, image = (
                json.loads(heard.latest[f"homeassistant/{kind}/pdiff_gate/{name}/config"])
                for kind, name in (
                    ("binary_sensor", "anomaly"),
                    ("binary_sensor", "fault"),
                    ("image", "snapshot"),
                )
            )
            assert len({entity["unique_id"] for entity in (anomaly, fault, image)}) == 3
            assert heard.latest[image["image_topic"]] == START.picture
            assert heard.latest[anomaly["state_topic"]] == b"ON"
            assert {heard.latest[own["topic"]] for own in anomaly["availability"]} == {b"online"}

            for notice in (replace(START, id="two"), END, replace(START, kind="lost", id="three")):
                sink.send(notice)
            becomes(heard, "pdiff/gate/status", b"offline")
            assert heard.latest[fault["state_topic"]] == b"ON"
            assert heard.latest[anomaly["state_topic"]] == b"ON", "another is still open"
            sink.send(replace(END, id="two"))
            becomes(heard, anomaly["state_topic"], b"OFF")
        becomes(heard, "pdiff/status", b"offline")
    assert [notice["id"] for notice in notices_in(heard)] == ["one", "two", "one", "three", "two"]


def test_any_name_gets_a_topic_of_its_own(tmp_path):
    names = ["rtsp://gate/#+", "rtsp://gate/+#", "門", "status"]
    with Broker(tmp_path) as broker, broker.subscriber() as heard, mqtt(broker.url) as sink:
        for name in names:
            sink.send(replace(START, video=name))
        wait_for(lambda: len(notices_in(heard)) == len(names))
    topics = {topic for topic, _ in heard.all if topic.endswith("/events")}
    assert [topic.count("/") for topic in topics] == [2] * len(names)


@pytest.mark.slow
def test_a_broker_that_forgot_everything_is_told_again_and_a_break_shows(tmp_path):
    with Broker(tmp_path, persistence=False) as broker, mqtt(broker.url) as sink:
        sink.add_source("gate", 0)
        sink.send(START)
        broker.stop()
        broker.start()
        with broker.subscriber() as heard:
            becomes(heard, "pdiff/gate/anomaly", b"ON")
            becomes(heard, "pdiff/status", b"online")
            assert "homeassistant/binary_sensor/pdiff_gate/anomaly/config" in heard.latest
            sink._client.socket().shutdown(socket.SHUT_RDWR)
            wait_for(lambda: ("pdiff/status", b"offline") in heard.all)
            becomes(heard, "pdiff/status", b"online")


def test_a_notice_that_the_broker_forbids_is_not_taken_for_delivered(tmp_path):
    (tmp_path / "rules").write_text("topic readwrite pdiff/status\n")
    rules = "allow_anonymous true", f"acl_file {tmp_path}/rules"
    refusal = pytest.raises(pdiff.PdiffError, match="Not authorized")
    with Broker(tmp_path, *rules) as broker, mqtt(broker.url) as sink, refusal:
        sink.send(START)


@pytest.mark.slow
def test_tls_is_verified_and_a_refused_login_costs_no_notice(tmp_path, capsys):
    if not (shutil.which("openssl") and shutil.which("mosquitto_passwd")):
        pytest.skip("openssl or mosquitto is not installed")
    for name in ("broker", "client"):
        key = f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key"
        subject = f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        line = f"openssl req -x509 {key} -out {name}.pem {subject}"
        subprocess.run(line.split(), cwd=tmp_path, check=True, capture_output=True)
    subprocess.run(
        ["mosquitto_passwd", "-c", "-b", tmp_path / "users", "me", "p/#@SECRET"], check=True
    )
    files = {"certfile": "broker.pem", "keyfile": "broker.key", "cafile": "client.pem"}
    lines = [
        f"{key} {tmp_path / name}" for key, name in (files | {"password_file": "users"}).items()
    ]
    trust = tmp_path / "broker.pem"
    own = {"certificate": tmp_path / "client.pem", "key": tmp_path / "client.key"}

    def log_in(client):
        client.tls_set(trust, *own.values())
        client.username_pw_set("me", "p/#@SECRET")

    broker = Broker(tmp_path, *lines, "require_certificate true")
    with broker, broker.subscriber(log_in) as heard:

        def sink(**options):
            return Mqtt(Mqtt.Options(url=f"mqtts://me@127.0.0.1:{broker.port}", **own, **options))

        worker = SinkWorker(sink(password="p/#@SECRET"))
        worker.send(START)
        said = is_said(capsys, "signed certificate")
        worker.replace(sink(password="wrong SECRET", trust=trust))
        said += is_said(capsys, "refused the connection")
        assert (heard.all, worker.waiting) == ([], 1)
        worker.replace(sink(password="p/#@SECRET", trust=trust))
        assert drain([worker], lambda: PATIENCE) == 0
        wait_for(lambda: notices_in(heard))
    assert "SECRET" not in said


@pytest.mark.parametrize(
    "url", ["127.0.0.1", "http://127.0.0.1", "mqtt://me:SEC/RET@127.0.0.1", "mqtt://127.0.0.1:x"]
)
def test_a_malformed_url_is_refused_unquoted(url):
    with pytest.raises(pdiff.PdiffError, match="such as mqtt://HOST") as caught:
        mqtt(url)
    assert "RET" not in str(caught.value)


def test_certificates_without_tls_are_refused():
    with pytest.raises(pdiff.PdiffError, match="must start with mqtts"):
        mqtt("mqtt://127.0.0.1", trust=__file__)


def test_a_key_with_no_certificate_is_refused():
    with pytest.raises(pdiff.PdiffError, match="needs its `certificate`"):
        mqtt("mqtts://127.0.0.1", key=__file__)
