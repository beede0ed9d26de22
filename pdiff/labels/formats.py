"""Reading label files. Each format's own counting is turned into 0-based, inclusive frames."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from pdiff.errors import LabelError
from pdiff.labels.annotations import Annotation, FrameMask, Intervals
from pdiff.labels.intervals_csv import read_interval_csv
from pdiff.labels.matching import JoinedLabels, Labels, NamedLabels, OrderedLabels

AVENUE_ENDING = "_label.mat"
_UBNORMAL_ENDING = "_tracks.txt"

_NAME_AND_FRAMES = re.compile(r"(?P<name>.+?)(?P<frames>(\s+-?\d+\s+-?\d+)+)")
_NAME_AND_CLASS = re.compile(r"(?P<name>\S+)\s+[A-Za-z]+")


def read_labels(path: str | Path) -> Labels:
    """Read a CSV of intervals, a benchmark's label file, or a folder with a file a video."""
    path = Path(path)
    if not path.exists():
        raise LabelError(f"The labels {path} do not exist.")
    if path.is_dir():
        return _folder(path)
    if path.name.endswith((AVENUE_ENDING, _UBNORMAL_ENDING)):
        return _one_file_a_video(path, [path])
    match path.suffix.lower():
        case ".m":
            return _ucsd(path)
        case ".mat":
            cells = load_cells(path, "gt")
            return OrderedLabels(path, [_starts_and_ends(path, cell) for cell in cells])
        case ".npy":
            return JoinedLabels(path, _flags(path))
        case ".txt" if _is_annotation_list(path):
            return _annotation_list(path)
    return read_interval_csv(path)


def _is_annotation_list(path: Path) -> bool:
    """As against a CSV that was saved as text."""
    opening = [line for _, line in islice(_lines(path), 30)]
    if any(re.search(r"\bvideo\b", line, re.IGNORECASE) for line in opening):
        return False
    return not opening or _NAME_AND_FRAMES.fullmatch(opening[0]) is not None


def _folder(folder: Path) -> Labels:
    for pattern in ("*.npy", f"**/*{AVENUE_ENDING}", f"**/*{_UBNORMAL_ENDING}"):
        if files := sorted(file for file in folder.glob(pattern) if file.name[0] != "."):
            return _one_file_a_video(folder, files)
    raise LabelError(f"{folder} holds no *.npy, *{AVENUE_ENDING} or *{_UBNORMAL_ENDING} files.")


def _one_file_a_video(path: Path, files: list[Path]) -> NamedLabels:
    # UBnormal has no file for a normal video.
    complete = not files[0].name.endswith(_UBNORMAL_ENDING)
    return NamedLabels(path, [read_annotation(file) for file in files], complete)


def read_annotation(path: Path) -> tuple[str, Annotation]:
    """One video's name and labels, from its `.npy`, `_label.mat` or `_tracks.txt` file."""
    if not path.is_file():
        raise LabelError(f"The labels {path} do not exist.")
    if path.name.endswith(AVENUE_ENDING):
        flags = np.array([mask.any() for mask in load_cells(path, "volLabel")])
        return path.name.removesuffix(AVENUE_ENDING), FrameMask(flags)
    if path.name.endswith(_UBNORMAL_ENDING):
        return path.name.removesuffix(_UBNORMAL_ENDING), Intervals(list(_ubnormal_runs(path)))
    return path.stem, FrameMask(_flags(path))


def _ubnormal_runs(path: Path) -> Iterator[tuple[int, int]]:
    """`object,start,end`: 0-based and inclusive, perhaps written as floats."""
    for place, line in _lines(path):
        try:
            _, first, last = (round(float(cell)) for cell in line.split(","))
        except (ValueError, OverflowError) as error:
            raise LabelError(f"{place}: expected 'object,start,end'.") from error
        yield first, last


def _ucsd(path: Path) -> OrderedLabels:
    """A line a clip, such as `gt_frame = [5:90, 140:200]`: 1-based and inclusive."""
    clips = []
    for place, line in _lines(path):
        code = line.partition("%")[0]
        if "gt_frame" not in code:
            continue
        listed = re.search(r"gt_frame\s*=\s*\[([\d\s:,;]*)\]", code)
        if listed is None:
            raise LabelError(f"{place}: expected a list such as 'gt_frame = [5:90, 140:200]'.")
        runs = re.findall(r"(\d+)(?:\s*:\s*(\d+))?", listed[1])
        clips.append(Intervals([(int(first) - 1, int(last or first) - 1) for first, last in runs]))
    return OrderedLabels(path, clips)


def _starts_and_ends(path: Path, cell: np.ndarray) -> Intervals:
    """A 2xK array of starts over ends: 1-based and inclusive."""
    if cell.size and cell.shape[0] != 2:
        raise LabelError(f"{path}: each cell of 'gt' must be 2xK, not {cell.shape}.")
    return Intervals([(int(first) - 1, int(last) - 1) for first, last in cell.reshape(2, -1).T])


def _annotation_list(path: Path) -> NamedLabels:
    """UCF-Crime's `name class s e s e`, or XD-Violence's `name s e ...`."""
    entries = []
    with_classes = False
    for place, line in _lines(path):
        if (row := _NAME_AND_FRAMES.fullmatch(line)) is None:
            raise LabelError(f"{place}: expected a video's name, then pairs of frame numbers.")
        numbers = [int(number) for number in row["frames"].split()]
        pairs = [p for p in zip(numbers[::2], numbers[1::2], strict=True) if p != (-1, -1)]
        if classed := _NAME_AND_CLASS.fullmatch(row["name"]):  # 1-based and inclusive.
            with_classes = True
            name = classed["name"]
            runs = [(start - 1, end - 1) for start, end in pairs]
        else:  # 0-based, with the end excluded.
            name = row["name"]
            runs = [(start, end - 1) for start, end in pairs]
        entries.append((name, Intervals(runs, clamp=True)))
    return NamedLabels(path, entries, complete=with_classes)


def _flags(path: Path) -> np.ndarray:
    """0 or 1 for each frame, as (N,), (1, N) or (N, 1); or pixel masks, as (N, H, W)."""
    array = load_npy(path)
    if array.ndim == 3:
        return np.array([mask.any() for mask in array])
    if array.squeeze().ndim > 1 or not np.isin(array, (0, 1)).all():
        raise LabelError(f"{path} must hold a 0 or a 1 for each frame.")
    return np.array(array, bool).ravel()


def load_npy(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise LabelError(f"{path} is not a plain NumPy array: {error}") from error


def load_cells(path: Path, variable: str) -> list[np.ndarray]:
    """The arrays in a MATLAB cell array."""
    from scipy.io import loadmat

    with path.open("rb") as file:
        try:
            found = loadmat(file, variable_names=[variable])
        except Exception as error:  # A damaged file can raise nearly anything.
            raise LabelError(f"{path} can't be read as a MATLAB file: {error}") from error
    if variable not in found:
        raise LabelError(f"{path} has no variable '{variable}'.")
    cells = found[variable]
    # MATLAB's cell2mat, and SciPy's savemat, turn cells of one shape into a plain array.
    return list(cells.ravel() if cells.dtype == object else cells.reshape(-1, *cells.shape[-2:]))


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that has content, after its place for messages."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    for number, line in enumerate(text.splitlines(), 1):
        if line.strip():
            yield f"{path}, line {number}", line.strip()
