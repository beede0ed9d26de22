from urllib.parse import unquote, urlsplit

import pytest

from pdiff import FootageError
from pdiff.live.sources import find_sources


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


@pytest.mark.parametrize("password", ["plain", "p@ss", "a/b#c?d", "p@ss/word", "50%"])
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
