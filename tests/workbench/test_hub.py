"""Opening a model by its name on a hub, here a mock on loopback, and the model card."""

import hashlib
import os
import shutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import pdiff
from commands import run_pdiff
from servers import serving

COMMIT = "0123456789abcdef0123456789abcdef01234567"


@pytest.fixture(scope="module")
def model(normal_footage, tmp_path_factory):
    changes = {"description": "The <b>gate</b> | [here](x)", "score.terms.main.scale": "range"}
    folder = tmp_path_factory.mktemp("published")
    pdiff.train("frame-difference", normal_footage, folder, size="tiny", overrides=changes)
    return folder


@pytest.fixture
def hub(model):
    """It has the model as lab/gate, and in the folder `night` of that one's revision v1."""
    folders = [f"{revision}{folder}" for revision, folder in (("main", ""), ("v1", "/night"))]
    folders += [COMMIT, f"{COMMIT}/night"]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            folder, _, name = self.path.removeprefix("/lab/gate/resolve/").rpartition("/")
            found = folder in folders and (model / name).is_file()
            content = (model / name).read_bytes() if found else b""
            self.send_response(200 if found else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("Content-Length", str(len(content)))
            if not found:
                self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.asked = []
    with serving(server):
        yield server


@pytest.mark.slow
def test_a_model_is_opened_by_name_and_then_from_the_cache(
    hub, model, normal_footage, tmp_path, cli
):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }
    arguments = (normal_footage / "day0.mp4", "--no-report", "--out")
    cli("score", model, *arguments, tmp_path / "local")

    def scores_of(name, **more):
        run_pdiff("score", name, *arguments, tmp_path / "out", env=environment | more)
        return (tmp_path / "out/scores.csv").read_text()

    expected = (tmp_path / "local/scores.csv").read_text()
    assert scores_of("hf://lab/gate@v1/night") == expected
    files = {path for path in hub.asked if "/resolve/" in path}
    assert files == {
        "/lab/gate/resolve/v1/night/model.json",
        f"/lab/gate/resolve/{COMMIT}/night/recipe.yaml",
        f"/lab/gate/resolve/{COMMIT}/night/weights.safetensors",
    }
    hub.asked.clear()
    assert scores_of("hf://lab/gate@v1/night", HF_HUB_OFFLINE="1") == expected and not hub.asked
    done = run_pdiff("score", "hf://lab/yard", *arguments, tmp_path, env=environment, ok=False)
    assert "lab/yard on the hub can't be fetched" in done.stderr


def test_nothing_is_fetched_for_a_mistyped_path_or_to_be_changed(normal_footage, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("asked"))
    with pytest.raises(pdiff.ModelError, match=r"does not exist.*hf://OWNER/NAME"):
        pdiff.Detector.load("runs/modle")
    for name in ("hf://gate", "hf://lab/gate/../other"):
        with pytest.raises(pdiff.ModelError, match="Name a model on the hub as"):
            pdiff.Detector.load(name)
    with pytest.raises(pdiff.ModelError, match="a model folder of your own"):
        pdiff.calibrate("hf://lab/gate", normal_footage)


def test_the_card_states_the_model_and_no_video(model):
    from huggingface_hub import ModelCard

    card = ModelCard.load(model / "README.md")
    assert card.data.library_name == "pdiff"
    assert "3 videos from 1 camera" in card.text and "day0" not in card.text
    assert f"| threshold | {pdiff.Detector.load(model).threshold:.4g}," in card.text
    assert r"The \<b\>gate\</b\> \| \[here\](x)" in card.text


def test_the_card_follows_the_model_and_keeps_what_others_wrote(model, incident_video, tmp_path):
    own = shutil.copytree(model, tmp_path / "model")
    card = own / "README.md"
    before = card.read_text(encoding="utf-8")
    edited = before.replace("---\n", "---\nlicense: mit\n", 1) + "\nBy Zoë.\n"
    card.write_text(edited, encoding="utf-8", newline="\r\n")
    threshold = f"| threshold | {pdiff.calibrate(own, incident_video, afresh=True).threshold:.4g},"
    after = card.read_text(encoding="utf-8")
    assert threshold in after and threshold not in before
    assert "license: mit" in after and after.endswith("By Zoë.\n")
    card.write_text("All mine.")
    pdiff.calibrate(own, incident_video)
    assert card.read_text() == "All mine."
