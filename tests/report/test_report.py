import json
import shutil
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

import pdiff
from commands import run_pdiff
from pdiff.video.reader import source_pictures
from videos import write_frames

MARKUP = "<img src=x onerror=alert(1)>"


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
    results = {"scores.csv", "regions.csv", "events.json"}
    assert files_in(out) == results | {"maps/mine.npz", "report_files/notes.txt"}


@pytest.fixture(scope="module")
def evaluated(fast_model, incident_video, tmp_path_factory):
    """The results for a file with a hostile name and a folder of frames, moved elsewhere."""
    folder = tmp_path_factory.mktemp("report")
    pictures = [p for *_, p in source_pictures(pdiff.Video("", incident_video))]
    write_frames(folder / "test/frames #1", [p[:143, :255] for p in pictures[:30]])
    shutil.copy(incident_video, folder / f"test/{MARKUP}.mp4")
    (folder / "labels.csv").write_text(f"video,start,end\n{MARKUP},4,6\n")
    options = "--data", "test", "--labels", "labels.csv", "--fps", 10, "--out", "out"
    assert "report.html" in run_pdiff("eval", fast_model, *options, cwd=folder).stdout
    shutil.rmtree(folder / "test")
    return (folder / "out").rename(folder / "moved 100%")


@pytest.fixture
def page(evaluated):
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    complaints = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1400, "height": 860}, offline=True)
        for trouble in ("console", "pageerror", "dialog"):
            page.on(trouble, complaints.append)
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or complaints.append(r))
        page.goto((evaluated / "report.html").as_uri())
        yield page
    assert not complaints


def settled_time(page):
    page.wait_for_function("video.readyState >= 2 && !video.seeking")
    return page.evaluate("video.currentTime")


def screen(page):
    return np.asarray(Image.open(BytesIO(page.locator("#screen").screenshot())), int)[..., :3]


@pytest.mark.slow
def test_the_page_plays_seeks_and_shows_names_as_text(page, evaluated):
    assert page.inner_text("#name") == MARKUP
    assert page.locator("img[src=x]").count() == 0
    auc = json.loads((evaluated / "metrics.json").read_text())["micro_auc"]
    assert f"{auc:.1%}" in page.inner_text("#figures")
    page.wait_for_function("document.querySelector('.thumbnail img').naturalWidth > 0")

    width = page.locator("#timeline").bounding_box()["width"]
    page.click("#timeline", position={"x": 0.2 * width, "y": 50})
    assert settled_time(page) == pytest.approx(2, abs=0.05)

    page.click("#videos .row:has-text('frames #1')")
    assert settled_time(page) == 0
    page.click("#play")
    page.wait_for_function("video.currentTime > 0.5")

    page.click("#events .row")
    strongest = max(json.loads((evaluated / "events.json").read_text()), key=lambda e: e["peak"])
    assert settled_time(page) == pytest.approx(strongest["peak_frame"] / 10, abs=0.05)


@pytest.mark.slow
def test_heat_lies_over_the_event_and_can_be_switched_off(page, evaluated):
    settled_time(page)
    page.uncheck("#heat")
    plain = screen(page)
    page.check("#heat")
    rows, columns = np.nonzero(abs(screen(page) - plain).max(2) > 40)
    assert 0 < len(rows) < plain[..., 0].size / 4
    strongest = max(json.loads((evaluated / "events.json").read_text()), key=lambda e: e["peak"])
    left, _, right, _ = np.multiply(strongest["box"], plain.shape[1] / 256)
    assert columns.min() < (left + right) / 2 < columns.max()
