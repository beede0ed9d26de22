"""An evaluation in words, for the terminal."""

from collections.abc import Iterator
from typing import Any

from pdiff.console import counted
from pdiff.evaluation.protocols import PROTOCOLS

_TITLES = {
    "micro_auc": "Micro AUC",
    "macro_auc": "Macro AUC",
    "ap": "AP",
    "eer": "EER",
    "rbdc": "RBDC",
    "tbdc": "TBDC",
}


def summarise(metrics: dict[str, Any]) -> str:
    return "\n".join([*_table(metrics), "", *_basis(metrics), *_events(metrics.get("events"))])


def _table(metrics: dict[str, Any]) -> Iterator[str]:
    yield f"{'':<11}{'result':<9}{'95% interval':<19}constant score"
    for name, title in _TITLES.items():
        if name in metrics:
            interval = " to ".join(map(_shown, metrics["intervals"].get(name, [None])))
            constant = _shown(metrics["constant"].get(name))
            yield f"{title:<11}{_shown(metrics[name]):<9}{interval:<19}{constant}"


def _basis(metrics: dict[str, Any]) -> Iterator[str]:
    labels = metrics["labels"]
    yield f"Protocol   {metrics['protocol']}: {PROTOCOLS[metrics['protocol']].description}"
    yield (
        f"Labels     {labels['anomalous_frames']:,} of {labels['frames']:,} frames anomalous, "
        f"hash {labels['sha256'][:12]}, from {labels['path']}"
    )
    yield (
        f"Frames     {metrics['frames']:,} evaluated, "
        f"{metrics['frames_left_out']:,} left out with no score"
    )
    yield (
        f"Videos     {metrics['videos']:,}; {metrics['videos_without_labels']:,} without labels "
        f"taken as normal; {metrics['videos_left_out_of_macro']:,} with one class left out of "
        "macro AUC"
    )
    if regions := metrics.get("regions"):
        yield (
            f"Regions    {regions['regions']:,} in {counted(regions['tracks'], 'track')}, over "
            f"{counted(regions['videos'], 'video')} ({regions['truth']})"
        )


def _events(events: dict[str, Any] | None) -> Iterator[str]:
    if events is None:
        return
    hourly = _shown(events["false_alarms_per_hour"], ",.1f")
    delay = f", median delay {events['median_delay']:.1f} s" if events["caught"] else ""
    yield (
        f"Events     {events['caught']:,} of {events['labelled']:,} caught{delay}; "
        f"{events['false_alarms']:,} false ({hourly} an hour of normal footage)"
    )
    yield (
        f"           they cover {_shown(events['anomalous_frames_inside'], '.1%')} of anomalous "
        f"frames and {_shown(events['normal_frames_inside'], '.1%')} of normal frames"
    )


def _shown(value: float | None, style: str = ".4f") -> str:
    return "-" if value is None else format(value, style)
