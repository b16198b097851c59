"""Ground-truth matrices, in which cell (i, j) is set if frames i and j show the same place."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.text.tables import Table

MAX_CELL_COUNT = 13_000**2


def parse_text_matrix(table: Table) -> np.ndarray:
    _, rows = table.find_numeric_rows()
    matrix = []
    for row in rows:
        values = table.parse_numbers(row)
        if not _is_binary(values):
            raise table.make_error(
                row[0],
                "this is neither a pair of ids (query_id, match_id) nor a matrix row of 0 and 1; "
                "for a trajectory, give --radius",
            )
        matrix.append(values > 0)
    return np.array(matrix)


def _read_matlab_matrix(path: Path) -> Any:
    from scipy.io import loadmat, whosmat
    from scipy.sparse import issparse

    try:
        variables = [entry for entry in whosmat(path) if len(entry[1]) == 2 and min(entry[1]) > 1]
        if len(variables) != 1:
            names = ", ".join(name for name, _, _ in variables) or "none"
            raise DenseLoopError(f"{path} must hold one matrix, and has: {names}")
        name, shape, matlab_class = variables[0]
        if matlab_class != "sparse":
            _check_cell_count(path, shape)
        matrix = loadmat(path, variable_names=[name])[name]
        is_binary = _is_binary(matrix.data if issparse(matrix) else matrix)
    except NotImplementedError:
        raise DenseLoopError(f"{path} is a MATLAB 7.3 file; save it with '-v7'") from None
    except DenseLoopError:
        raise
    except Exception as error:  # SciPy raises many exception types for a damaged file.
        raise DenseLoopError(f"{path} is not a readable MATLAB file: {error}") from None
    if not is_binary:
        raise DenseLoopError(f"{path}: the matrix `{name}` holds values other than 0 and 1")
    return matrix


def _read_image_matrix(path: Path) -> np.ndarray:
    from PIL import Image

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(path) as image:
                _check_cell_count(path, image.size)
                gray = np.asarray(image if image.mode.startswith("I") else image.convert("L"))
    except (OSError, Image.DecompressionBombError) as error:
        raise DenseLoopError(f"{path} is not a readable image: {error}") from None
    is_bright = gray > (int(gray.min()) + int(gray.max())) // 2
    return (
        is_bright if is_bright.mean() <= 0.5 else ~is_bright
    )  # Loops have the less frequent color.


def _check_cell_count(path: Path, shape: tuple[int, int]) -> None:
    if shape[0] * shape[1] > MAX_CELL_COUNT:
        raise DenseLoopError(f"{path} has more than {MAX_CELL_COUNT:,} cells; give a list of pairs")


def _is_binary(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1) | (values == 255)).all())


MATRIX_READERS: dict[str, Callable[[Path], Any]] = {
    ".mat": _read_matlab_matrix,
    **dict.fromkeys(
        [".png", ".bmp", ".pgm", ".pbm", ".gif", ".tif", ".tiff", ".jpg", ".jpeg"],
        _read_image_matrix,
    ),
}
