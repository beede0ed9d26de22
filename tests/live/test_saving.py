"""Clips and snapshots stay within their limits, and notices outlast the process."""

import os
import shutil
import threading
from base64 import b64decode
from dataclasses import replace

import av
import numpy as np
import pytest

import pdiff
from pdiff.live.delivery import SinkWorker, drain
from pdiff.live.outbox import FILE, open_outbox
from pdiff.live.watcher import FunctionSink
from pdiff.video.writer import snapshot
from pdiff_plugins.clips import Clip, Snapshot
from pdiff_plugins.sinks import Webhook
from servers import PATIENCE, receiver, wait_for


def start(number, **fields):
    return pdiff.Notice(
        "anomaly", "start", f"20240501-120000-gate-{number:08x}", "", "gate", 0, **fields
    )


def test_the_oldest_snapshots_go_and_nothing_else(tmp_path):
    def save(number):  # Each with a new sink, as after a restart.
        sink = Snapshot(Snapshot.Options(folder=tmp_path, limit_mb=0.0035))
        sink.send(start(number, picture=bytes(1000)))
        os.utime(path := tmp_path / f"{start(number).id}.jpg", (number, number))
        return path

    edited, renamed, copied = map(save, range(3))
    edited.write_bytes(edited.read_bytes() + b"my notes")
    alike, link = tmp_path / f"{start(99).id}.jpg", tmp_path / f"{start(98).id}.jpg"
    alike.write_bytes(bytes(9000))
    link.symlink_to(alike)
    killed, writing, other = (tmp_path / f"{n}.partial" for n in (start(97).id, start(96).id, "a"))
    for path in (killed, writing, other):
        path.touch()
    for path in (killed, other, alike):
        os.utime(path, (0, 0))
    mine = {edited, alike, link, other, writing, renamed.rename(tmp_path / "evidence.jpg")}
    mine.add(shutil.copy2(copied, tmp_path / "copy.jpg"))
    saved = [save(number) for number in range(3, 9)]
    assert set(tmp_path.iterdir()) == mine | set(saved[-3:])


@pytest.mark.parametrize(("limit", "kept"), [(1e-6, [2]), (None, [0, 1, 2])])
def test_the_newest_clip_stays_whatever_the_limit_and_plays(tmp_path, limit, kept):
    sink = Clip(Clip.Options(folder=tmp_path, limit_mb=limit))
    for number in range(3):
        sink.send(start(number))
        for frame in range(5):
            sink.see("gate", frame / 10, snapshot(np.zeros((90, 160, 3), np.uint8), 160))
        sink.remove_source("gate")
    assert sorted(path.stem for path in tmp_path.iterdir()) == [start(n).id for n in kept]
    with av.open(tmp_path / f"{start(2).id}.mp4") as clip:
        assert len(list(clip.decode())) == 5


def test_a_webhook_can_carry_the_picture():
    with receiver() as server:
        sinks = [
            Webhook(Webhook.Options(url=f"http://{server.host}", picture=p)) for p in (True, False)
        ]
        for worker in map(SinkWorker, sinks):
            worker.send(start(0, picture=b"\xff\xd8"))
            drain([worker], lambda: PATIENCE)
    with_it, without = (body for *_, body in server.posts)
    assert (b64decode(with_it["picture"]), "picture" in without) == (b"\xff\xd8", False)


def test_the_next_watch_delivers_what_waited_and_ends_what_was_open(tmp_path, capsys):
    taken, release = [], threading.Event()
    notices = [start(0), start(0).cut_short("Gone."), start(1, box=(1, 2, 3, 4)), start(2)]
    notices.append(notices[-1].cut_short("Gone."))

    def take_three(notice):
        if len(taken) == 3:
            release.wait(PATIENCE)
        else:
            taken.append(notice)

    with open_outbox(tmp_path, ()) as outbox:
        worker = SinkWorker(FunctionSink(take_three), "hook", outbox)
        outbox.add("removed", start(9))
        for notice in notices:
            worker.send(notice)
        wait_for(lambda: worker.waiting == 2)
        assert drain([worker], lambda: 0) == 0
    release.set()
    for _ in range(2):
        with open_outbox(tmp_path, ["hook"]) as outbox:
            drain([SinkWorker(FunctionSink(taken.append), "hook", outbox)], lambda: PATIENCE)
    *delivered, end = taken
    assert delivered == notices
    assert end == replace(notices[2].cut_short(end.reason), at=end.at)
    assert capsys.readouterr().err.count("'removed' is gone") == 1


def test_a_damaged_outbox_is_named(tmp_path):
    (tmp_path / FILE).write_text("not a database" * 20)
    with pytest.raises(pdiff.PdiffError, match="Delete it"), open_outbox(tmp_path, ()):
        pass
