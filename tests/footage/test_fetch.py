import hashlib
import io
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from pdiff import Archive, FootageError
from pdiff.video.fetch import fetch
from pdiff_plugins.datasets import Avenue, ShanghaiTech, Ucsd

FRAME = "UCSD/UCSDped2/Train/Train001/001.tif"
CONTENT = np.random.default_rng(0).bytes(5000)


def tar_of(name):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        member = tarfile.TarInfo(name)
        member.size = len(CONTENT)
        tar.addfile(member, io.BytesIO(CONTENT))
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, asked = self.server, self.headers["Range"]
        server.ranges.append(asked)
        start = int(asked[6:-1]) if asked and server.resumes else 0
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(server.body) - start)
        self.end_headers()
        self.wfile.write(server.body[start : server.stop_at])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """A server on loopback that holds the UCSD archive."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.ranges, server.resumes, server.stop_at = tar_of(FRAME), [], True, None
        server.url = f"http://127.0.0.1:{server.server_port}/ucsd.tar.gz"
        expect(monkeypatch, Ucsd, server.url, server.body)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def expect(monkeypatch, dataset, url, *bodies):
    archives = [Archive(url, hashlib.sha256(body).hexdigest()) for body in bodies]
    monkeypatch.setattr(dataset, "archives", archives)


@pytest.mark.parametrize("resumes", [True, False])
def test_a_broken_download_is_resumed(server, tmp_path, resumes):
    server.stop_at, server.resumes = 2000, resumes
    with pytest.raises(FootageError, match="again to resume"):
        fetch(Ucsd, tmp_path)
    server.stop_at = None
    assert fetch(Ucsd, tmp_path) == [tmp_path / "UCSD/UCSDped2"]
    assert server.ranges == [None, "bytes=2000-"]
    assert (tmp_path / FRAME).read_bytes() == CONTENT


def test_fetching_again_downloads_and_overwrites_nothing(server, tmp_path):
    fetch(Ucsd, tmp_path)
    (tmp_path / FRAME).write_text("edited")
    fetch(Ucsd, tmp_path)
    assert (len(server.ranges), (tmp_path / FRAME).read_text()) == (1, "edited")


def test_a_wrong_checksum_leaves_nothing(server, tmp_path):
    server.body = tar_of("other")
    with pytest.raises(FootageError, match="SHA-256"):
        fetch(Ucsd, tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_archive_cannot_write_outside_its_folder(server, tmp_path, monkeypatch):
    server.body = tar_of("../../outside")
    expect(monkeypatch, Ucsd, server.url, server.body)
    with pytest.raises(FootageError, match="safely"):
        fetch(Ucsd, tmp_path / "data")
    assert not list(tmp_path.rglob("outside"))


def test_archives_on_disk_are_verified_and_kept(server, tmp_path, monkeypatch):
    members = ("Avenue Dataset/testing_videos/01.avi", "ground_truth_demo/1_label.mat", "other")
    *files, wrong = zips = [tmp_path / f"{number}.zip" for number in range(3)]
    for file, member in zip(zips, members, strict=True):
        with zipfile.ZipFile(file, "w") as zipped:
            zipped.writestr(member, CONTENT)
    expect(monkeypatch, Avenue, server.url, *(file.read_bytes() for file in files))
    with pytest.raises(FootageError, match=r"2\.zip is none of"):
        fetch(Avenue, tmp_path / "data", [wrong])
    assert fetch(Avenue, tmp_path / "data", files[::-1]) == [tmp_path / "data/Avenue Dataset"]
    assert (tmp_path / "data" / members[1]).exists()
    assert server.ranges == []
    assert all(file.exists() for file in zips)


def test_other_benchmarks_say_where_to_get_them(tmp_path):
    with pytest.raises(FootageError, match="svip-lab"):
        fetch(ShanghaiTech, tmp_path)


@pytest.mark.parametrize(("target", "inside"), [("001.tif", True), ("../../../../../x", False)])
def test_a_link_becomes_a_copy_unless_it_leaves_the_archive(
    target, inside, server, tmp_path, monkeypatch
):
    monkeypatch.delattr(tarfile.TarFile, "extractall")  # It is unsafe before Python 3.11.4.
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        file, link = tarfile.TarInfo(FRAME), tarfile.TarInfo(FRAME.replace("001.tif", "002.tif"))
        file.size = len(CONTENT)
        link.type, link.linkname = tarfile.SYMTYPE, target
        tar.addfile(file, io.BytesIO(CONTENT))
        tar.addfile(link)
    server.body = buffer.getvalue()
    expect(monkeypatch, Ucsd, server.url, server.body)
    if inside:
        fetch(Ucsd, tmp_path)
        assert (tmp_path / link.name).read_bytes() == CONTENT
        assert not (tmp_path / link.name).is_symlink()
    else:
        with pytest.raises(FootageError, match="safely"):
            fetch(Ucsd, tmp_path)
        assert not (tmp_path / "UCSD").exists()
