"""The parts of a site, on loopback: cameras that act on cue, their models, and a real broker."""

import getpass
import os
import shutil
import subprocess
import threading
from contextlib import contextmanager
from copy import copy
from types import SimpleNamespace

import cv2
import pytest
from paho.mqtt.client import CallbackAPIVersion, Client

import pdiff
from launching import free_port
from pdiff.bench.live import Camera, Tape
from pdiff.demo.scene import Actor, film, record, walkers
from servers import is_listening, wait_for

PATIENT = {"max_lag": 1000, "lost_after": 1000, "frozen_after": 1000}
_VAN = Actor(2, x=-22, y=90, speed=160, size=(44, 26), colour=(200, 30, 30), is_person=False)


class View:
    """A street of some size, with a model of its own that takes no training."""

    def __init__(self, folder, size=(256, 144), street=0):
        def filmed(name, actors):
            frames = (cv2.resize(picture, size) for picture in film(actors, 4, street=street))
            return record(folder / name, frames)

        self.normal, self.model = filmed("normal.mp4", walkers(4, street)), folder / "model"
        small = {"footage.size": 64, "footage.stretch": False, "footage.fps": 10}
        pdiff.train("frame-difference", self.normal, self.model, overrides=small)
        self._tape = Tape(filmed("tape.mp4", [_VAN]))

    def camera(self, port=0):
        """It shows an empty street, and a speeding van again and again while `alarm` is set."""
        alarm, calm, busy = threading.Event(), self._tape._packets[:20], self._tape._packets[20:]

        def packets():
            yield from calm
            while True:
                yield from busy if alarm.is_set() else calm

        def play():
            tape = copy(self._tape)
            tape._packets = packets()
            return tape.play()

        camera = Camera(play, 10, port)
        camera.alarm = alarm
        return camera


class Broker:
    """Mosquitto, which keeps its sessions over a restart. Use it in a `with` block."""

    def __init__(self, folder, *lines, persistence=True):
        self._program = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
        if not self._program:
            pytest.skip("mosquitto is not installed")
        self.port, self._file = free_port(), folder / "mosquitto.conf"
        self.url = f"mqtt://127.0.0.1:{self.port}"
        shared = [
            f"user {getpass.getuser()}",
            f"persistence {str(persistence).lower()}",
            f"persistence_location {folder}/",
            "log_dest none",
            f"listener {self.port} 127.0.0.1",
        ]
        self._file.write_text("\n".join([*shared, *(lines or ["allow_anonymous true"]), ""]))

    def start(self):
        self._process = subprocess.Popen([self._program, "-c", self._file])
        wait_for(lambda: is_listening(self.port) or self._process.poll() is not None)
        assert self._process.poll() is None

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    @contextmanager
    def subscriber(self, prepare=lambda client: None, name="subscriber"):
        """Gives every message in `all`, and each topic's last in `latest`."""
        heard, ready = SimpleNamespace(all=[], latest={}), threading.Event()

        def hear(_, __, message):
            heard.all.append((message.topic, message.payload))
            heard.latest[message.topic] = message.payload

        client = Client(CallbackAPIVersion.VERSION2, name, clean_session=False)
        client.on_connect = lambda *_: client.subscribe("#", qos=1)
        client.on_subscribe, client.on_message = lambda *_: ready.set(), hear
        client.reconnect_delay_set(1, 1)
        prepare(client)
        client.connect("127.0.0.1", self.port)
        client.loop_start()
        try:
            wait_for(ready.is_set)
            yield heard
        finally:
            client.disconnect()
            client.loop_stop()
