"""Writes a Matplotlib figure atomically, marked so that a later run may replace it."""

import io
from pathlib import Path

from matplotlib.figure import Figure

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.outputs.files import write_file_atomically
from denseloop_ros.io.outputs.ownership import OWNER_MARK

_METADATA_KEYS = {"png": "Software", **dict.fromkeys(("svg", "pdf", "eps", "ps"), "Creator")}
# Matplotlib writes no metadata in these formats, but their readers ignore trailing bytes.
_FORMATS_WITH_TRAILING_MARK = "jpg", "jpeg", "tif", "tiff", "webp"


def write_figure(path: Path, figure: Figure, dpi: int) -> None:
    """Write `figure` in the format that the suffix of `path` names."""
    image_format, buffer = path.suffix[1:].lower(), io.BytesIO()
    key = _METADATA_KEYS.get(image_format)
    options = {"metadata": {key: OWNER_MARK}} if key else {}
    try:
        figure.savefig(buffer, format=image_format, dpi=dpi, **options)  # type: ignore[arg-type]
    except ValueError as error:  # The format is not supported.
        raise DenseLoopError(f"cannot write {path}: {error}") from None
    if image_format in _FORMATS_WITH_TRAILING_MARK:
        buffer.seek(0, io.SEEK_END)
        buffer.write(OWNER_MARK.encode())
    write_file_atomically(path, [buffer.getvalue()])
