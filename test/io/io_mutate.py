"""Usage: io_mutate.py TRIALS FILE...

Reads mutated copies of each file, and prints the frame count and the peak memory in MB.
"""

import re
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.source import open_source

random, frames = np.random.default_rng(0), 0
for path in map(Path, sys.argv[2:]):
    original = np.fromfile(path, np.uint8)
    # Mutate near zero bytes, which mark structure and not pixel data.
    structure = np.flatnonzero(original == 0)
    for trial in range(int(sys.argv[1])):
        data = original.copy()
        offsets = random.choice(structure, 1 + trial % 4) + random.integers(-2, 3)
        data[offsets % len(data)] = random.choice([1, 64, 127, 255], len(offsets))
        data[: random.integers(len(data)) if trial % 5 == 0 else None].tofile(path)
        with suppress(DenseLoopError):
            frames += sum(1 for _ in open_source(path).frames())
print(frames, int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024)
