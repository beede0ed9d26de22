import pytest

import pdiff
from pdiff.bench.day import Script, watch_a_day


def test_a_whole_day_has_vans_that_outstay_the_background_and_ends_on_an_incident():
    script = Script(24 * 3600)
    parked = [van for van in script.vans if van.leaves - van.stops > 600]
    assert (len(parked), len(script.incidents)) == (24, 48)
    assert script.seconds - 60 < script.incidents[-1].leaves < script.seconds
    assert max(van.leaves for van in script.vans) < script.incidents[-1].start


@pytest.mark.slow
def test_a_very_short_day_is_scored_to_its_last_incident(fast_model, tmp_path):
    day = watch_a_day(pdiff.Detector.load(fast_model), 0.02, tmp_path)
    assert (day.frames, day.unended, day.incidents[-1]) == (720, 0, True)
    assert len(day.memory_mb) == len(day.disk_mb) == 10
    assert len(list(tmp_path.glob("clip/*"))) == 1 < len(day.incidents)
