"""A site's file: its keys, its errors, its schema, and what each camera's rules let through."""

import json
import re
import shutil
from datetime import datetime
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from PIL import Image

import pdiff
from pdiff.live.cameras import Period
from pdiff.live.config import SiteFile
from pdiff.recipes.document import parse_document
from servers import receiver

MANUAL = Path(__file__).parents[2] / "docs/site.md"


@pytest.fixture
def site(tmp_path, fast_model, incident_video):
    """Write a site's file beside a model and a recording of a Wednesday noon."""
    (tmp_path / "model").symlink_to(fast_model)
    shutil.copy(incident_video, tmp_path / "2024-05-01_12-00-00.mp4")

    def write(text):
        camera = "source: 2024-05-01_12-00-00.mp4, model: model"
        (tmp_path / "site.yaml").write_text(text.replace("CAMERA", camera))
        return tmp_path / "site.yaml"

    return write


@pytest.mark.slow
def test_each_camera_has_its_own_rules_and_sinks(cli, site, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "from a variable")
    (tmp_path / "secret").write_text("from a file\n")
    with receiver() as hook:
        file = site(f"""
sinks:
  log: {{type: json-lines, path: shared.jsonl}}
cameras:
  plain:
    <<: {{CAMERA}}
    sinks:
      - type: webhook
        url: http://{hook.host}/
        headers:
          A: ${{TOKEN}}
          B: ${{file:secret}}
      - {{type: clip, folder: saved, before: 1, after: 0}}
      - {{type: snapshot, folder: saved}}
  private: {{CAMERA, shared_sinks: []}}
  deaf: {{CAMERA, threshold: 1000}}
  brief: {{CAMERA, least_seconds: 30}}
  lasting:
    <<: {{CAMERA}}
    least_seconds: 1.5
    sinks: [{{type: clip, folder: late, before: 1, after: 0}}]
  nights: {{CAMERA, schedule: 18:00-07:00}}
  midweek: {{CAMERA, schedule: [sun, Tue-Thu 9:00-17:00]}}
  ignoring: {{CAMERA, zones: {{road: {{ignore: [[0, 40], [256, 40], [256, 144], [0, 144]]}}}}}}
  roofs: {{CAMERA, zones: {{roofs: {{watch: [[0, 0], [1, 0], [1, 0.25], [0, 0.25]]}}}}}}
  zoned:
    <<: {{CAMERA}}
    zones:
      road: {{watch: [[0, 60], [256, 60], [256, 120], [0, 120]]}}
      chimney: {{watch: [[200, 0], [256, 0], [256, 20]]}}
""")
        lines = [json.loads(line) for line in cli("watch", "--config", file).splitlines()]
    ends = {line["video"]: line for line in lines if line["state"] == "end"}
    assert set(ends) == {"plain", "private", "lasting", "midweek", "zoned"}
    assert len(lines) == 2 * len(ends)
    assert ends["zoned"]["zones"] == ["road"]
    logged = [json.loads(line) for line in (tmp_path / "shared.jsonl").read_text().splitlines()]
    assert logged == [line for line in lines if line["video"] != "private"]
    assert [body for *_, body in hook.posts] == [n for n in lines if n["video"] == "plain"]
    assert [hook.posts[0][1][key] for key in "AB"] == ["from a variable", "from a file"]

    plain, lasting = ends["plain"], ends["lasting"]
    began = datetime.fromisoformat(plain["began"]) - datetime(2024, 5, 1, 12)
    assert began.total_seconds() == plain["start"] == lasting["start"]
    frames = [pdiff.Video("", Path(end["clip"])).probe().frames for end in (plain, lasting)]
    assert frames[0] == pytest.approx(frames[1], abs=1), "a late notice's clip has its start"
    picture = np.asarray(Image.open(plain["snapshot"]), int)
    rows, columns = np.nonzero(abs(picture - (255, 69, 87)).max(2) < 20)
    drawn = np.array([columns.min(), rows.min(), columns.max(), rows.max()]) / 2
    assert drawn == pytest.approx(plain["box"], abs=3)
    left, top, right, bottom = 2 * np.array(plain["box"])
    is_van = abs(picture[top:bottom, left:right] - (200, 30, 30)).max(2) < 25
    assert is_van.mean() > 0.1, "it is the picture of the peak"


MISTAKES = {
    "cameras:\n  a:\n    <<: {CAMERA}\n    treshold: 2": ":4: .*Did you mean 'threshold'",
    "cameras:\n  a: {source: x}": ":2: cameras.a.model: Field required",
    "cameras:\n  a:\n    source: 2024-05-01_12-00-00.mp4\n    model: no": ":4: .*does not exist",
    "cameras:\n  a:\n    model: model\n    source: rtsp://me:${UNSET}@127.0.0.1": ":4: .*UNSET",
    "cameras:\n  a:\n    model: model\n    source: ftp://me:SECRET@127.0.0.1": ":4: .*must start",
    "cameras:\n  a:\n    <<: {CAMERA}\n    schedule:\n    - sat\n    - 9-5": ":6: .*write days",
    "cameras:\n  a: {CAMERA, zones: {z: {watch: [[0, 0], [5, 5], [9, 9]]}}}": ":2: .*in a line",
    "cameras:\n  a: {CAMERA, zones: {z: {}}}": ":2: .*either 'watch' or 'ignore'",
    "cameras:\n  a: {CAMERA, masks: trees.png}": ":2: .*trees.png does not exist",
    "cameras:\n  a: {CAMERA, shared_sinks: [hook]}": ":2: .*no sink 'hook'",
    "cameras:\n  a: {CAMERA, set: {score.smothing: 1}}": ":2: .*smoothing",
    "cameras:\n  a: {CAMERA}\n  a: {CAMERA}": ":3: .*twice",
    "cameras: {a: {CAMERA}}\nsinks:\n  x: {type: webhok}": ":3: .*Did you mean 'webhook'",
    "cameras: {a: {CAMERA}}\nsinks:\n  x: {type: webhook, url: SECRET}": ":3: .*is a URL",
    "cameras: {a: {CAMERA}}\nsinks:\n- json-lines\n- {type: clip, before: SECRET}": ":4: .*number",
    "cameras: {a: {CAMERA}}\nsinks:\n  x:\n    url: ${file:gone}": ":4: .*gone can't be read",
    "cameras: {a: {CAMERA}}\ntimezone: Europe/Berlim": ":2: .*Europe/Berlin",
    "cameras: {a: {CAMERA}}\nlisten: 99999": ":2: .*give a port",
    "cameras:": ":1: cameras: Field required",
}


@pytest.mark.parametrize("text", MISTAKES)
def test_a_mistake_is_given_its_line_and_no_secret(cli, site, text):
    with pytest.raises(pdiff.PdiffError, match=f"site.yaml{MISTAKES[text]}") as caught:
        cli("watch", "--config", site(text), "--check")
    assert "SECRET" not in str(caught.value)


def test_options_that_the_file_would_override_are_refused(cli, site):
    file = site("cameras: {a: {CAMERA, zones: , sinks: }}")
    assert "is valid: a" in cli("watch", "--config", file, "--check", "--device", "cpu")
    for more in (["--max-lag", "2"], ["model"]):
        with pytest.raises(pdiff.PdiffError, match="belongs in the site's file"):
            cli("watch", "--config", file, *more)


def test_a_least_duration_that_nothing_still_could_reach_is_refused(cli, site):
    with pytest.raises(pdiff.PdiffError, match=r"least_seconds: .* never be announced"):
        cli("watch", "--config", site("cameras: {gate: {CAMERA, least_seconds: 300}}"))


def test_the_manuals_example_is_valid_and_the_schema_knows_mistakes(cli, tmp_path, monkeypatch):
    example = re.search(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    monkeypatch.setattr("pdiff.live.config.with_secrets", str)
    (tmp_path / "site.yaml").write_text(example)
    assert SiteFile(tmp_path / "site.yaml").config.cameras["gate"].least_seconds

    schema = json.loads(cli("watch", "--schema"))
    jsonschema.Draft7Validator.check_schema(schema)
    is_valid = jsonschema.Draft7Validator(schema).is_valid
    assert is_valid(parse_document(example, "").value)
    for right, wrong in [("least_seconds", "least"), ("model:", "#"), ("type: mqtt", "type: clip")]:
        assert not is_valid(parse_document(example.replace(right, wrong), "").value)


@pytest.mark.parametrize(
    ("text", "inside", "outside"),
    [
        (
            "mon-fri 18:00-07:00",
            ["1 18:00", "6 06:59"],
            ["1 06:00", "1 17:59", "6 07:00", "6 19:00"],
        ),
        ("Saturday, Sunday", ["6 00:00", "7 23:59"], ["5 23:59", "1 00:00"]),
        ("fri – mon 9:30 to 24:00", ["7 09:30", "1 23:59"], ["2 00:00", "2 12:00", "5 09:29"]),
        ("22:00-06:00", ["1 00:00", "3 22:00"], ["3 06:00"]),
    ],
)
def test_periods(text, inside, outside):
    for moment in inside + outside:  # 1 January 2024 was a Monday.
        holds = Period.parse(text).holds(datetime.strptime(f"2024 {moment}", "%Y %d %H:%M"))
        assert holds == (moment in inside), moment


@pytest.mark.parametrize(
    "text", ["", "mo", "mon-", "8:00-8:00", "25:00-3:00", "8am-5pm", "mon 18:00"]
)
def test_an_unclear_period_is_refused(text):
    with pytest.raises(ValueError, match="hours"):
        Period.parse(text)
