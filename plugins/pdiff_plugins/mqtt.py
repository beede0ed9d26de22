"""The sink that publishes to an MQTT broker, in the form that Home Assistant discovers."""

import json
import logging
import re
import ssl
import sys
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import unquote, urlsplit

from pydantic import BeforeValidator, Field, FilePath, SecretStr

import pdiff
from pdiff_plugins.sinks import PICTURE_SIDE

if TYPE_CHECKING:
    from paho.mqtt.client import Client, MQTTMessage
    from paho.mqtt.reasoncodes import ReasonCode

logger = logging.getLogger("pdiff.mqtt")

_PORTS = {"mqtt": 1883, "mqtts": 8883}
_KEEP_ALIVE, _LONGEST_BACKOFF = 30, 10
_SECONDS_TO_SIGN_OFF = 2
_TOPIC = r"^[^#+/$\x00-\x1f]+(/[^#+/\x00-\x1f]+)*$"

_Login = Annotated[
    SecretStr, BeforeValidator(lambda given: str(given) if type(given) is int else given, str | int)
]


@dataclass
class _Camera:
    is_watched: bool = False
    open: dict[str, str] = field(default_factory=dict)
    """The kind of each event that has yet to end, by its id."""


class Mqtt(pdiff.Sink):
    """Publishes each notice, and each camera's state, to a broker that speaks MQTT 5.

    Notices wait until the broker has acknowledged them. States are retained, and are published
    afresh at each connection, so none that is out of date is ever queued.
    """

    class Options(pdiff.Options):
        url: SecretStr
        """The broker: mqtt://HOST, or mqtts://HOST for TLS. It may have a port and a login."""
        username: _Login | None = None
        """In place of the URL's."""
        password: _Login | None = None
        """In place of the URL's. It needs no escaping."""
        topic: str = Field("pdiff", pattern=_TOPIC)
        """What every topic starts with. Each watch on a broker needs its own."""
        discovery: str | None = Field("homeassistant", pattern=_TOPIC)
        """Home Assistant's discovery prefix. With null, nothing is published there."""
        picture: bool = True
        """Publish each camera's latest marked JPEG."""
        trust: FilePath | None = None
        """A PEM file of the broker's certificate authority. Default: the system's authorities."""
        certificate: FilePath | None = None
        """A PEM file of the client's certificate, for a broker that asks for one."""
        key: FilePath | None = None
        """Its private key, if that is in a file of its own."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.picture_side = PICTURE_SIDE if options.picture else 0
        self._status = f"{options.topic}/status"
        self._cameras: dict[str, _Camera] = {}
        self._changed = threading.Condition()  # Guards all that the network's thread shares.
        self._answers: dict[int, ReasonCode] = {}
        self._has_started = self._is_online = self._is_closing = False
        self._complaint: str | None = None
        self._client = self._make_client()

    def add_source(self, video: str, delay: float) -> None:
        self._start()
        with self._changed:
            self._cameras.setdefault(video, _Camera()).is_watched = True
            self._describe(video)
            self._publish_state(video)

    def remove_source(self, video: str) -> None:
        with self._changed:
            self._cameras[video] = _Camera()
            self._publish_state(video)

    def send(self, notice: pdiff.Notice) -> None:
        self._start()
        base = self._topic_of(notice.video)
        with self._changed:
            self._wait_for(lambda: self._is_online)
            events = self._cameras.setdefault(notice.video, _Camera()).open
            if notice.state == "start":
                events[notice.id] = notice.kind
            else:
                events.pop(notice.id, None)
            if notice.picture:  # First, so that an automation which the notice starts finds it.
                self._retain(f"{base}/snapshot", notice.picture)
            self._publish_state(notice.video)
            self._answers.clear()
        # The client sends it again after each reconnection, until the broker answers.
        number = self._client.publish(f"{base}/events", notice.to_json(), qos=1).mid
        with self._changed:
            self._wait_for(lambda: number in self._answers)
            if (answer := self._answers[number]).is_failure:
                raise pdiff.PdiffError(
                    f"the broker refused the {notice.state} of {notice.id}: {answer}."
                )

    def close(self) -> None:
        with self._changed:
            self._is_closing = True
            if self._is_online:
                self._answers.clear()
                number = self._client.publish(self._status, "offline", retain=True).mid
                self._changed.wait_for(lambda: number in self._answers, _SECONDS_TO_SIGN_OFF)
        self._client.disconnect()
        self._client.loop_stop()

    def _make_client(self) -> "Client":
        from paho.mqtt.client import Client
        from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion

        options = self.options
        try:
            url = urlsplit(options.url.get_secret_value().strip())
            if url.scheme not in _PORTS or not url.hostname or url.path.strip("/") or url.port == 0:
                raise ValueError
            url.hostname.encode("idna")
        except ValueError:
            raise pdiff.PdiffError(
                "A broker is a URL such as mqtt://HOST or mqtts://HOST:PORT. Give a password that "
                "holds / ? or # as `password`."
            ) from None
        client = Client(CallbackAPIVersion.VERSION2, protocol=MQTTProtocolVersion.MQTTv5)
        username = _login_part(options.username, url.username)
        password = _login_part(options.password, url.password)
        if password and not username:
            raise pdiff.PdiffError("A broker's password needs a username.")
        client.username_pw_set(username, password)
        if url.scheme == "mqtts":
            client.tls_set_context(self._tls())
        elif options.trust or options.certificate or options.key:
            raise pdiff.PdiffError("Certificates are for TLS, so the URL must start with mqtts://.")
        client.will_set(self._status, "offline", qos=1, retain=True)
        client.reconnect_delay_set(1, _LONGEST_BACKOFF)
        client.on_connect, client.on_connect_fail = self._on_connect, self._on_connect_fail
        client.on_disconnect, client.on_publish = self._on_disconnect, self._on_publish
        client.on_message = self._on_status
        client.connect_async(url.hostname, url.port or _PORTS[url.scheme], _KEEP_ALIVE)
        return client

    def _tls(self) -> ssl.SSLContext:
        options = self.options
        if options.key and not options.certificate:
            raise pdiff.PdiffError("A `key` needs its `certificate`.")
        try:
            context = ssl.create_default_context(cafile=options.trust)
            if options.certificate:  # With no password given, OpenSSL would ask at the terminal.
                context.load_cert_chain(options.certificate, options.key, password="")
        except ssl.SSLError:
            raise pdiff.PdiffError(
                "`trust` and `certificate` must be PEM files, and `key` the certificate's own, "
                "with no password."
            ) from None
        return context

    def _start(self) -> None:
        """Only now, since a sink may be built just to check its options."""
        if not self._has_started:
            self._has_started = True
            self._client.loop_start()

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        while not self._changed.wait_for(condition, 0.2):
            if self.is_abandoned:
                raise pdiff.PdiffError("the broker is out of reach.")

    def _topic_of(self, video: str) -> str:
        return f"{self.options.topic}/{_slug(video)}"

    def _retain(self, topic: str, payload: str | bytes) -> None:
        if self._is_online and not self._is_closing:
            self._client.publish(topic, payload, retain=True)

    def _publish_state(self, video: str) -> None:
        camera, base = self._cameras[video], self._topic_of(video)
        kinds = set(camera.open.values())
        is_available = camera.is_watched and "lost" not in kinds
        self._retain(f"{base}/anomaly", "ON" if "anomaly" in kinds else "OFF")
        self._retain(f"{base}/fault", "ON" if kinds - {"anomaly"} else "OFF")
        self._retain(f"{base}/status", "online" if is_available else "offline")

    def _describe(self, video: str) -> None:
        """Tell Home Assistant of a camera, as a device with two sensors and a picture."""
        if self.options.discovery is None:
            return
        base = self._topic_of(video)
        device = f"{_slug(self.options.topic)}_{_slug(video)}"
        entities: dict[tuple[str, str], dict[str, Any]] = {
            ("binary_sensor", "anomaly"): {
                "state_topic": f"{base}/anomaly",
                "device_class": "motion",
                "availability": [{"topic": self._status}, {"topic": f"{base}/status"}],
                "availability_mode": "all",
            },
            ("binary_sensor", "fault"): {"state_topic": f"{base}/fault", "device_class": "problem"},
        }
        if self.options.picture:
            entities["image", "snapshot"] = {"image_topic": f"{base}/snapshot"}
        for (platform, name), own in entities.items():
            shared = {
                "name": name.title(),
                "unique_id": f"{device}_{name}",
                "availability": [{"topic": self._status}],
                "device": {"identifiers": [device], "name": video, "manufacturer": "pdiff"},
            }
            topic = f"{self.options.discovery}/{platform}/{device}/{name}/config"
            self._retain(topic, json.dumps(shared | own))

    def _on_connect(
        self, client: Any, data: Any, flags: Any, answer: "ReasonCode", *_: Any
    ) -> None:
        if answer.is_failure:
            self._complain(f"refused the connection: {answer}")
            return
        if self._complaint:
            logger.info("The MQTT broker is back.")
        self._complaint = None
        with self._changed:
            self._is_online = True
            for video, camera in self._cameras.items():
                if camera.is_watched:
                    self._describe(video)
                self._publish_state(video)
            self._retain(self._status, "online")
            self._changed.notify_all()
        self._client.subscribe(self._status)

    def _on_status(self, client: Any, data: Any, message: "MQTTMessage") -> None:
        """The will of an earlier connection comes only once the broker has given up on that one."""
        if message.payload == b"offline":
            with self._changed:
                self._retain(self._status, "online")

    def _on_connect_fail(self, *_: Any) -> None:
        error = sys.exception()  # The client calls this as it handles the error, and passes none.
        reason = getattr(error, "verify_message", None) or getattr(error, "strerror", None)
        self._complain(f"can't be reached: {str(reason or error).rstrip('.')}")

    def _on_disconnect(self, *_: Any) -> None:
        with self._changed:
            self._is_online = False
        if not (self._is_closing or self._complaint):
            self._complain("closed the connection")

    def _on_publish(
        self, client: Any, data: Any, number: int, answer: "ReasonCode", *_: Any
    ) -> None:
        with self._changed:
            self._answers[number] = answer
            self._changed.notify_all()

    def _complain(self, what: str) -> None:
        if what != self._complaint:
            logger.warning(f"the MQTT broker {what}. Its notices will wait.")
        self._complaint = what


def _login_part(given: SecretStr | None, in_url: str | None) -> str | None:
    if given:
        return given.get_secret_value()
    return unquote(in_url) if in_url else None


def _slug(name: str) -> str:
    """A name as one level of a topic. One that has to change gets a digest, to keep it apart."""
    plain = re.sub(r"[^A-Za-z0-9_-]+", "_", name)
    return name if plain == name else f"{plain.strip('_')}_{zlib.crc32(name.encode()):08x}"
