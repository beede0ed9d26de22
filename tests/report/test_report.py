import json
import re
import shlex
import shutil
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from threading import Thread

import av
import cv2
import numpy as np
import pytest
from PIL import Image

import pdiff
from commands import run_pdiff
from firefox import firefox
from pdiff.demo.scene import Actor, film, record, walkers
from pdiff.report.marked import read_marked
from pdiff.results import read_events
from servers import wait_for
from videos import write_frames

NAME = "<img src=x onerror=alert(1)> 2024-05-01_13-05-00"
LONG_NAME = "NVR_channel_01_main_stream_north_gate_exported_frames"
DESKTOP, PHONE = {"width": 1400, "height": 860}, {"width": 390, "height": 800}
LOCAL = ("file:", "data:", "blob:", "http://127.0.0.1:")


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("[!.]*") if path.is_file()}


def test_scoring_again_leaves_nothing_stale_and_takes_nothing_else(
    fast_model, incident_video, tmp_path
):
    detector, out = pdiff.Detector.load(fast_model), tmp_path / "results"
    shutil.copy(incident_video, tmp_path)
    videos = pdiff.find_videos(tmp_path, split="test")
    assert pdiff.score_and_report(detector, videos, out, maps=True).page.is_file()
    assert pdiff.find_videos(tmp_path, split="test") == videos, "previews are not footage"
    assert np.load(out / "maps/incident.npz")["50"].max() > 0
    (tmp_path / "labels.csv").write_text("video,start,end\nincident,4,6\n")
    pdiff.evaluate(out / "scores.csv", tmp_path / "labels.csv", out=out)
    np.savez(out / "maps/mine.npz", np.zeros(1))
    (out / "report_files/notes.txt").touch()

    assert pdiff.score_and_report(detector, videos, out, report=False).page is None
    results = {"scores.csv", "regions.csv", "events.json", "coverage.json"}
    assert files_in(out) == results | {"maps/mine.npz", "report_files/notes.txt"}


@pytest.fixture(scope="module")
def evaluated(fast_model, tmp_path_factory):
    """The results for a dated file with a hostile name and two folders of frames, moved elsewhere.

    Vans pass from 2 s to 4 s and from 7 s to 9 s. Only the first is labelled, and so is a calm
    stretch of one folder. The other folder has lost frames.
    """
    folder = tmp_path_factory.mktemp("report")
    van = {"x": 0, "y": 90, "speed": 70, "size": (44, 26), "colour": (200, 30, 30)}
    vans = [Actor(start, **van, is_person=False, leaves=start + 2) for start in (2, 7)]
    record(folder / f"test/{NAME}.mp4", film([*walkers(12, seed=9), *vans], 12))
    calm = [cv2.resize(picture, (255, 143)) for picture in film(walkers(3, seed=9), 3)]
    write_frames(folder / f"test/{LONG_NAME} #1", calm)
    (write_frames(folder / f"test/{LONG_NAME} #2", calm) / "015.png").write_text("junk")
    (folder / "test/notes.txt").touch()
    (folder / "labels.csv").write_text(f"video,start,end\n{NAME},2,4\n{LONG_NAME} #1,1,2\n")
    options = "--data", "test", "--labels", "labels.csv", "--fps", 10, "--out", "out"
    done = run_pdiff("eval", fast_model, *options, "--ignore", "0,0,128,18", cwd=folder, ok=False)
    assert "report.html" in done.stdout
    shutil.rmtree(folder / "test")
    return (folder / "out").rename(folder / "moved 100%")


@pytest.fixture(scope="module")
def events(evaluated):
    return read_events(evaluated / "events.json")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def other_browser(tmp_path_factory):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("firefox is not on PATH")
    with firefox(program, tmp_path_factory.mktemp("profile")) as running:
        yield running


@pytest.fixture
def open_page(browser, evaluated):
    complaints, pages = [], []

    def open_page(address=None, **options):
        page = browser.new_page(**{"viewport": DESKTOP, "offline": address is None} | options)
        pages.append(page)
        for trouble in ("console", "pageerror", "dialog"):
            page.on(trouble, complaints.append)
        page.on("request", lambda r: r.url.startswith(LOCAL) or complaints.append(r))
        page.set_default_timeout(20_000)
        page.goto(address or (evaluated / "report.html").as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not complaints


@pytest.fixture
def page(open_page):
    return open_page()


def settled_time(page):
    page.wait_for_function("video.readyState >= 2 && !video.seeking")
    return page.evaluate("video.currentTime")


def screen(page):
    return np.asarray(Image.open(BytesIO(page.locator("#screen").screenshot())), int)[..., :3]


def is_box(pixels):
    return abs(np.asarray(pixels, int) - (255, 69, 87)).max(2) < 25


def row(page, text):
    return page.locator("#events .row", has_text=text)


def peak_time(event):
    return pytest.approx(event.peak_frame / 10, abs=0.05)


@pytest.mark.slow
def test_the_page_plays_seeks_and_shows_names_as_text(page, evaluated, events):
    assert page.inner_text("#name") == NAME
    assert page.locator("img[src=x]").count() == 0
    auc = json.loads((evaluated / "metrics.json").read_text())["micro_auc"]
    assert f"{auc:.1%}" in page.inner_text("#figures")
    page.wait_for_function("document.querySelector('.thumbnail img').naturalWidth > 0")

    page.click("#timeline", position={"x": page.evaluate("timeline.x(2)"), "y": 50})
    assert settled_time(page) == pytest.approx(2, abs=0.05)
    assert "13:05:0" in page.inner_text("#clock")

    page.click("#videos .row:has-text('#1')")
    assert settled_time(page) == 0
    page.click("#play")
    page.wait_for_function("video.currentTime > 0.5")

    page.click("#events .row")
    assert settled_time(page) == peak_time(max(events, key=lambda event: event.peak))
    assert page.inner_text("#reading") == f"Score {page.inner_text('#events .peak')}"
    assert "1 May 2024, 13:05:0" in page.inner_text("#events .row")


@pytest.mark.slow
def test_heat_lies_over_the_event_and_can_be_switched_off(page, events):
    settled_time(page)
    page.uncheck("#heat")
    plain = screen(page)
    page.check("#heat")
    rows, columns = np.nonzero(abs(screen(page) - plain).max(2) > 40)
    assert 0 < len(rows) < plain[..., 0].size / 4
    strongest = max(events, key=lambda event: event.peak)
    left, _, right, _ = np.multiply(strongest.box, plain.shape[1] / 256)
    assert columns.min() < (left + right) / 2 < columns.max()


@pytest.mark.slow
def test_the_address_names_the_event_and_a_plain_server_seeks(open_page, evaluated, events):
    handler = partial(SimpleHTTPRequestHandler, directory=evaluated)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        page = open_page(f"http://127.0.0.1:{server.server_port}/report.html")
        for text, event in zip(["Labelled anomaly$", "False alarm"], events, strict=True):
            row(page, re.compile(text)).click()
            assert settled_time(open_page(page.url)) == peak_time(event)
        server.shutdown()


@pytest.mark.slow
def test_an_event_plays_from_before_its_start_and_box_and_highlight_follow(page, events):
    first = events[0]
    row(page, re.compile("Labelled anomaly$")).click()
    settled_time(page)
    page.keyboard.press("Space")
    page.wait_for_function(
        "row => row.ariaCurrent == 'true'", arg=row(page, "False").element_handle()
    )
    assert first.start - 2 < page.evaluate("video.played.start(0)") < first.start
    page.keyboard.press("Space")
    page.wait_for_function("video.paused")

    centres = []
    for time in (2.7, 3.7):  # The van is wholly in the picture.
        page.evaluate(f"seek({time})")
        settled_time(page)
        pixels = screen(page)
        width = min(pixels.shape[1], pixels.shape[0] * 256 / 144)  # Less the bars at its sides.
        centres.append(np.nonzero(is_box(pixels))[1].mean() / width)
    assert centres[1] - centres[0] == pytest.approx(70 / 256, abs=0.1), "the van's speed"


@pytest.mark.slow
def test_an_event_can_be_passed_on_as_a_marked_picture_and_a_clip(page, evaluated, events):
    row(page, "False alarm").click()
    picture = Image.open(evaluated / page.get_attribute("#picture", "href"))
    rows, columns = np.nonzero(is_box(picture))
    drawn = np.array([columns.min(), rows.min(), columns.max(), rows.max()]) * 256 / picture.width
    assert drawn == pytest.approx(events[1].box, abs=3)
    with av.open(evaluated / page.get_attribute("#clip", "href")) as clip:
        frames = [frame.to_ndarray(format="rgb24") for frame in clip.decode(video=0)]
    assert {frame.shape for frame in frames} == {(144, 256, 3)}
    assert len(frames) > events[1].last_frame - events[1].first_frame + 20


@pytest.mark.slow
def test_misses_and_false_alarms_are_listed_and_the_keys_reach_them(page):
    for kind, text in (("missed", "#1"), ("false", "False alarm")):
        page.select_option("#show", kind)
        assert [text in shown for shown in page.locator("#events .row").all_inner_texts()] == [True]
    page.select_option("#show", "all")
    for key in "nn":
        page.keyboard.press(key)
    assert "raised no event" in page.inner_text("#chosen")
    assert settled_time(page) == pytest.approx(1.5, abs=0.05)
    page.keyboard.press("p")
    assert page.inner_text("#name") == NAME
    page.focus("#videos .row:has-text('#2')")
    page.keyboard.press("Space")
    assert page.inner_text("#name").endswith("#2")


@pytest.mark.slow
def test_the_page_says_what_was_not_checked(page):
    assert "notes.txt" in page.text_content("#left-out")
    page.click("#videos .row:has-text('Partly checked')")
    assert "of 3\u00a0s was not checked" in page.inner_text("#problems")
    assert re.search(r"6\.\d% of the picture is ignored", page.inner_text("#problems"))
    page.evaluate("seek(1.55)")
    settled_time(page)
    assert page.inner_text("#reading") == "Not checked: damaged or missing"
    page.wait_for_function("player.ignored.complete")
    hatched = screen(page)
    page.evaluate("player.ignored = null, player.draw()")
    _, columns = np.nonzero(abs(screen(page) - hatched).max(2) > 20)
    assert columns.max() / hatched.shape[1] == pytest.approx(0.5, abs=0.02)


@pytest.mark.slow
def test_on_a_phone_the_player_comes_into_view_and_scrolling_never_seeks(open_page):
    page = open_page(viewport=PHONE, has_touch=True)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    is_whole = "names => names.every(name => name.scrollWidth <= name.clientWidth)"
    assert page.eval_on_selector_all("#videos b", is_whole)
    row(page, "Missed").tap()
    stage = page.locator("#stage").bounding_box()
    assert 0 <= stage["y"] <= PHONE["height"] - stage["height"]

    time, scrolled = settled_time(page), page.evaluate("scrollY")
    x, y = 90, page.locator("#timeline").bounding_box()["y"] + 60
    touch = partial(page.context.new_cdp_session(page).send, "Input.dispatchTouchEvent")
    for kind, up in (("touchStart", 0), *(("touchMove", 20 * step) for step in range(1, 6))):
        touch({"type": kind, "touchPoints": [{"x": x, "y": y - up}]})
    touch({"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"scrollY > {scrolled}")
    assert settled_time(page) == time


@pytest.mark.slow
def test_ticks_outlast_a_reload_and_are_saved_for_accept(page, fast_model, events):
    assert page.locator("#events .tick").count() == len(events), "a miss can't be marked"
    assert page.is_hidden("#marked")
    page.check(f"#events .markable:has-text('{events[0].id}') input")
    row(page, "False alarm").click()
    page.keyboard.press("m")
    page.reload()
    assert page.locator("#events :checked").count() == 2
    page.uncheck("#chosen input")
    with page.expect_download() as saving:
        page.click("#save-marks")
    assert saving.value.suggested_filename == "normal.json"
    assert read_marked(saving.value.path()) == [events[0].id]
    words = ["pdiff", "accept", str(fast_model), "--results", "out", "--marked", "normal.json"]
    assert shlex.split(page.inner_text("#command")) == words
    page.click("#clear-marks")
    page.reload()
    assert page.is_hidden("#marked")


@pytest.mark.slow
@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
@pytest.mark.parametrize("name", ["browser", "other_browser"], ids=["chromium", "firefox"])
def test_each_browser_plays_seeks_and_marks_from_disk(
    request, name, size, evaluated, events, tmp_path
):
    """It leaves a screenshot in its temporary folder."""
    page, first = request.getfixturevalue(name).new_page(viewport=size), events[0]
    request.addfinalizer(page.close)

    def place(selector):
        element = f"document.querySelector({selector!r})"
        page.evaluate(f"{element}.scrollIntoView({{block: 'center'}})")
        return page.evaluate(f"{element}.getBoundingClientRect().toJSON()")

    def click(selector, x=None):
        box = place(selector)
        page.mouse.click(box["x"] + (x or box["width"] / 2), box["y"] + box["height"] / 2)

    def ticked():
        return page.evaluate("[...document.querySelectorAll('.tick :checked')].map(t => t.value)")

    def shows_van_at(time):
        """The frame itself must have changed, and not only the clock and the box."""
        box, pixels = place("#screen"), Image.open(BytesIO(page.screenshot())).convert("RGB")
        pixels = np.asarray(pixels.crop([box[s] for s in ("left", "top", "right", "bottom")]), int)
        _, columns = np.nonzero(abs(pixels - (200, 30, 30)).max(2) < 25)
        scale = min(box["width"] / 256, box["height"] / 144)
        middle = 128 + (columns.mean() - box["width"] / 2) / scale if len(columns) else np.inf
        return abs(middle - 70 * (time - 2)) < 15

    page.goto((evaluated / "report.html").as_uri())
    click("#heat")
    for time in (3.5, 2.5):
        click("#timeline", page.evaluate(f"timeline.x({time})"))
        assert settled_time(page) == pytest.approx(time, abs=0.1)
        wait_for(partial(shows_van_at, time))
    click("#play")
    page.wait_for_function("video.currentTime > 3.5")
    click("#play")
    click("#heat")

    click(f".markable:has([value='{first.id}']) .row")
    wait_for(lambda: ticked() or click("#chosen input"))  # It moves while the page is loading.
    page.reload()
    assert settled_time(page) == peak_time(first)
    wait_for(ticked)
    assert ticked() == [first.id, first.id], "beside the player, and in its row"
    assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
    assert "can't be played" not in page.evaluate("document.body.innerText")
    (tmp_path / "report.png").write_bytes(page.screenshot(full_page=True))
