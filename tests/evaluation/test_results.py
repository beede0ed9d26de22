import csv

import numpy as np
import pytest

from pdiff import LabelError
from pdiff.results import Event, ScoresWriter, read_events, read_scores, write_events

RISKY = ["=1+1", "+a", "-a", "@a", " =a", "\t@b"]
PLAIN = ["Test001", "01", "1e5", "2024-03-01", "MARCH1", "true", "'s gate", 'a,"b"', "café/日本"]


def test_only_formulas_are_escaped_and_names_come_back_unchanged(tmp_path):
    path = tmp_path / "scores.csv"
    with ScoresWriter(path) as writer:
        for name in RISKY + PLAIN:
            writer.write(name, 0, 0, 1)
    cells = [row[0] for row in csv.reader(path.read_text("utf-8").splitlines())]
    assert cells[1:] == [f"'{name}" for name in RISKY] + PLAIN
    assert list(read_scores(path)) == RISKY + PLAIN


def test_the_first_releases_escaped_numbers_are_read(tmp_path):
    (tmp_path / "s.csv").write_text("video,frame,score\n'01,0,1\n'2024-03-01,0,1\n")
    assert list(read_scores(tmp_path / "s.csv")) == ["01", "2024-03-01"]


def test_rows_scored_before_a_failure_are_kept(tmp_path):
    path = tmp_path / "scores.csv"
    with pytest.raises(KeyboardInterrupt), ScoresWriter(path, ["raw"]) as writer:
        writer.write("a", 0, 0, None)
        writer.write("a", 1, 0.04, np.float32(0.5), [2])
        raise KeyboardInterrupt
    assert path.read_text() == "video,frame,time,score,raw\na,0,0.000,,\na,1,0.040,0.5,2\n"


def test_another_tools_rows_may_come_in_any_order(tmp_path):
    (tmp_path / "s.csv").write_text("Score;Frame;Video\n0,25;2;a\n1e-3;0;b\nnan;0;a\n-3;1; a \n")
    np.testing.assert_equal(read_scores(tmp_path / "s.csv")["a"].score, [np.nan, -3, 0.25])


@pytest.mark.parametrize(
    ("rows", "message"),
    [("a,0,1\na,0,2", "line 3: frame 0 of 'a' already"), ("a,0,inf", "finite"), ("", "no scores")],
)
def test_bad_score_files_are_refused(tmp_path, rows, message):
    (tmp_path / "s.csv").write_text(f"video,frame,score\n{rows}")
    with pytest.raises(LabelError, match=message):
        read_scores(tmp_path / "s.csv")


def test_events_come_back_unchanged(tmp_path):
    events = [Event("a", 0.1, 0.5, 1, 5, 2.5, 3, (1, 2, 3, 4), "motion")]
    write_events(tmp_path / "events.json", events)
    assert read_events(tmp_path / "events.json") == events
    (tmp_path / "events.json").write_text('[{"video": "a"}]')
    with pytest.raises(LabelError, match=r"events\.json.*start"):
        read_events(tmp_path / "events.json")
