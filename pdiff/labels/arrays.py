"""Loading NumPy and MATLAB files. Neither may hold pickles."""

from pathlib import Path

import numpy as np

from pdiff.errors import LabelError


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
