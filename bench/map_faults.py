"""Kills a map's writer, and fills its disk.

    python bench/map_faults.py kills [--count 100]
    python bench/map_faults.py full-disk DIRECTORY     on a small disk, which this fills

As root, this gives a small disk that nothing else sees:

    unshare -m sh -c 'mount -t tmpfs -o size=8m none "$0" &&
        python bench/map_faults.py full-disk "$0"' "$(mktemp -d)"
"""

import argparse
import contextlib
import hashlib
import itertools
import multiprocessing
import random
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from large_map import extract_keyframes

from denseloop_ros.detector import LoopDetector
from denseloop_ros.sim import Drive
from denseloop_ros.store import KeyframeStore
from denseloop_ros.store.summary import summarize_map

KEYFRAME_RATE_HZ = 30  # Every keyframe is stored.


def write_until_killed(path, fingerprint, keyframes, pipe):
    store = KeyframeStore(fingerprint, path)
    for keyframe in itertools.cycle(keyframes):
        track = replace(keyframe.origin.track, session=store.session)
        store.add_keyframe(replace(keyframe, origin=replace(keyframe.origin, track=track)))
        pipe.send((time.monotonic(), len(store)))
        time.sleep(1 / KEYFRAME_RATE_HZ)


def compute_file_digests(directory):
    # The -shm file holds only a temporary index.
    files = (file for file in directory.iterdir() if not file.name.endswith("-shm"))
    return {file.name: hashlib.md5(file.read_bytes()).digest() for file in files}


def measure_kills(kill_count, directory):
    """Each writer reopens the map of the last killed one, and may be killed while opening it."""
    with LoopDetector(threads=1) as detector:
        keyframes = extract_keyframes(detector, Drive(laps=0.3))
    context, rng, max_loss_s = multiprocessing.get_context("fork"), random.Random(0), 0.0
    for trial in range(kill_count):
        path = directory / "site.map"
        if trial % 20 == 0:
            path.unlink(missing_ok=True)
            KeyframeStore(detector.fingerprint, path).close()
            saved_count = 0
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(
            target=write_until_killed, args=(path, detector.fingerprint, keyframes, sender)
        )
        child.start()
        sender.close()
        time.sleep(rng.uniform(0, 0.05 if trial % 5 == 0 else 2.5))
        assert child.is_alive(), "the writer could not open the map"
        killed_at = time.monotonic()
        child.kill()
        child.join()

        digests_before = compute_file_digests(directory)
        with KeyframeStore(detector.fingerprint, path, writable=False) as store:
            assert len(store) >= saved_count, "an earlier session lost keyframes"
            saved_count = len(store)
        assert summarize_map(path, check_all=True).checked == saved_count
        assert compute_file_digests(directory) == digests_before, "reading changed a file"
        with contextlib.suppress(EOFError):
            while True:
                added_at, keyframe_count = receiver.recv()
                max_loss_s = max(
                    max_loss_s, killed_at - added_at if keyframe_count > saved_count else 0
                )
    print(
        f"{kill_count} kills: the map always opened, and lacked at most the last {max_loss_s:.2f} s"
    )


def measure_full_disk(directory):
    path, filler_path, drive = directory / "site.map", directory / "ballast", Drive()

    def fill_disk():
        with filler_path.open("wb", buffering=0) as file, contextlib.suppress(OSError):
            while True:
                file.write(bytes(4096))

    for scenario in ("fills while running", "is full at the start"):
        path.unlink(missing_ok=True)
        LoopDetector(save_map=path).close()
        with contextlib.ExitStack() as stack:
            if scenario == "is full at the start":
                fill_disk()
            detector = stack.enter_context(LoopDetector(save_map=path, threads=1))
            loop_count = 0
            for frame in drive:
                if frame.id == 15 and not filler_path.exists():
                    fill_disk()
                loop_count += detector.process(frame).loop is not None
            print(f"the disk {scenario}: {loop_count} loops; {detector.store.error}")
            print(f"  meanwhile the map opens, with {summarize_map(path).keyframes} keyframes")
            filler_path.unlink()
            time.sleep(3)
            saved = f"{summarize_map(path).keyframes} of {len(detector.store)} keyframes"
            print(f"  with free space again: {saved} saved; the error is {detector.store.error}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("kills").add_argument("--count", type=int, default=100)
    parts.add_parser("full-disk").add_argument("directory", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=vars(options).get("directory")) as work_directory:
        if options.part == "kills":
            measure_kills(options.count, Path(work_directory))
        else:
            measure_full_disk(Path(work_directory))
