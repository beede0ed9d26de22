from urllib.parse import unquote, urlsplit

import pytest

from commands import run_pdiff
from pdiff import FootageError, find_videos
from pdiff.console import printable
from pdiff.live.sources import find_sources
from videos import numbered_frames, write_video


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("rtsp://admin:SECRET@cam:554/main", "rtsp://cam:554/main"),
        ("rtsp://admin:SE@C/R#E?T@cam/main", "rtsp://cam/main"),
        ("http://cam/v.cgi?channel=2&p=SECRET", "http://cam/v.cgi?channel=2&p=***"),
        ("http://cam/v.cgi?pwd=SE/CR=ET", "http://cam/v.cgi?pwd=***"),
        ("http://cam/v.cgi?pwd=SE@CRET", "http://cam/***"),
        ("http://u:SECRET@cam/v.cgi?pwd=SE@CRET", "http://cam/***"),
        ("rtsp://cam/user=admin_password=SECRET_channel=1.sdp", "rtsp://cam/user=***"),
        ("rtsp://cam/stream=1_password=SECRET", "rtsp://cam/stream=***"),
    ],
)
def test_a_name_holds_no_secret(url, name):
    (source,) = find_sources(url)
    assert source.name == name
    assert "CRET" not in repr(source)


@pytest.mark.parametrize(
    "password", ["plain", "p@ss", "a/b#c?d", "p@ss/word", "50%", "pa%41ss", "ab%cd"]
)
def test_a_pasted_password_never_changes_the_host(password):
    parts = urlsplit(find_sources(f"rtsp://admin:{password}@cam:554/main")[0].address)
    assert (parts.hostname, unquote(parts.password), parts.path) == ("cam", password, "/main")


def test_an_at_sign_in_the_path_is_left_there():
    url = "http://cam:8080/feeds/gate@2x"
    assert find_sources(url)[0].address == url


@pytest.mark.parametrize("typed", ["rstp://admin:SECRET@cam/main", "admin:SECRET@cam/main"])
def test_a_mistyped_url_is_refused_without_its_password(typed):
    with pytest.raises(FootageError, match="rtsp") as caught:
        find_sources(typed)
    assert "SECRET" not in str(caught.value)


def test_sources_that_differ_only_in_secrets_are_named_apart():
    names = [source.name for source in find_sources(["http://cam/?k=1", "http://cam/?k=2"])]
    assert names == ["http://cam/?k=***", "http://cam/?k=*** (2)"]


def test_a_missing_webcam_is_named():
    with pytest.raises(FootageError, match="no webcam at /dev/video97"):
        find_sources(97)


def test_an_escaped_password_is_not_escaped_twice():
    url = "rtsp://admin:p%40ss%2F%C3%A9@cam/main"
    assert find_sources(url)[0].address == url


@pytest.mark.parametrize("password", ["p%40ss", "a:b@c/d e#é"])
@pytest.mark.parametrize("placeholder", ["${PASSWORD}", "${file:password.txt}"])
def test_a_password_comes_as_it_is_from_a_variable_or_a_file(
    password, placeholder, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PASSWORD", password)
    (tmp_path / "password.txt").write_bytes(f"{password}\r\n".encode("utf-8-sig"))
    (source,) = find_sources(f"rtsp://admin:{placeholder}@cam/main")
    assert unquote(urlsplit(source.address).password) == password
    assert source.name == "rtsp://cam/main"


def test_a_placeholder_keeps_a_token_or_a_whole_url_out_of_the_name(monkeypatch):
    monkeypatch.setenv("TOKEN", "SECRET")
    monkeypatch.setenv("GATE", "rtsp://cam/SECRET")
    sources = find_sources(["rtsp://cam/${TOKEN}", "${GATE}"])
    assert [source.name for source in sources] == ["rtsp://cam/${TOKEN}", "${GATE}"]
    assert {source.address for source in sources} == {"rtsp://cam/SECRET"}
    with pytest.raises(FootageError, match="NOT_SET is not set"):
        find_sources("rtsp://admin:${NOT_SET}@cam/main")


@pytest.mark.parametrize("url", ["rtsp://admin:SEC/RET@cam/main", "http://cam/v?key=SECRET"])
def test_commands_that_read_files_refuse_a_url_without_its_secret(url):
    with pytest.raises(FootageError, match=r"://cam/.* use `pdiff watch`") as caught:
        find_videos(url, split="test")
    assert "RET" not in str(caught.value)


def test_a_missing_file_with_an_at_sign_is_named_in_full():
    with pytest.raises(FootageError, match=r"gate@2x\.mp4 does not exist"):
        find_sources("gate@2x.mp4")


@pytest.mark.slow
@pytest.mark.parametrize("command", [("recipes", "list"), ("recipes", "show"), ("data", "check")])
def test_no_error_repeats_a_secret_or_a_control_code(command):
    for argument in ("rtsp://admin:SEC RET@cam/main", "a\x1b]0;title\x07\x1b[2J.mp4"):
        said = run_pdiff(*command, argument, ok=False).stderr
        assert "cam/main" in said or "\\x1b]0;title" in said
        assert "RET" not in said
        assert "\x1b" not in said


@pytest.mark.slow
def test_a_name_found_in_a_folder_stays_text(tmp_path):
    write_video(tmp_path / "a\x1b]0;title\x07.mp4", numbered_frames(20))
    (tmp_path / "b\x9b2J.mp4").write_bytes(b"not a video")
    done = run_pdiff("data", "check", tmp_path, ok=False)
    said = done.stdout + done.stderr
    assert "b\\x9b2J" in said
    assert said == printable(said)


def test_a_secrets_file_may_end_in_blanks_but_not_be_empty(tmp_path):
    (path := tmp_path / "password.txt").write_text("a b \r\n  \r\n")
    (source,) = find_sources(url := f"rtsp://admin:${{file:{path}}}@cam/main")
    assert unquote(urlsplit(source.address).password) == "a b"
    path.write_text("\n")
    with pytest.raises(FootageError, match=r"password\.txt is empty"):
        find_sources(url)
