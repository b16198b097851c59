"""The rows of the recall table: the keyframes that each plays, and how its loops are scored."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, permutations, product
from pathlib import Path

import cv2
import variants

from denseloop_ros.evaluate.scoring import score_loops
from denseloop_ros.evaluate.truth import read_truth
from denseloop_ros.frame import Origin, Track
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.presets import PRESETS
from denseloop_ros.settings import Settings
from denseloop_ros.sim import Drive
from denseloop_ros.training.decision import image_variants, partial_maps, playback
from denseloop_ros.training.decision.streams import KeyframeCache, Stream

BASE_STREAMS = ["city_centre_left", "new_college_left", "new_college_right", "office_loop"]
# These have no variants.
HARD_STREAMS = ["campus_day", "campus_night", "campus_night_across", "corridor", "alberta_evening"]
VARIANTS = ["clean", *image_variants.REVISIT_VARIANTS, *variants.IMAGE_VARIANTS, "video"]
FIRST_LAP_LENGTHS = {"city_centre_left": 670, "office_loop": 40, "new_college_left": 94}
# Revisits in the opposite direction, which only a rig can see and the truth omits.
RIG_UNLABELED_IDS = [range(510, 526), range(965, 1008), range(1033, 1053)]

Loops = list[tuple[int, int, float]]  # Query id, match id and evidence.


@dataclass
class Case:
    """One run of the detector, which is one cell of the table."""

    column: str
    keyframes: list[Keyframe]
    compute_score: Callable[[Loops], tuple[float, Loops]]  # Returns the recall and the false loops.
    preset: str = "default"
    unstored_ids: Collection[int] = ()
    ids_show_drops: bool = False  # Gaps in the ids count as dropped frames.


@dataclass
class CaseFactory:
    data_directory: Path
    cache_directory: Path
    thread_count: int
    segment_lengths: list[int]  # In frames, for partial maps. A third of it in a short stream.
    partial_map_source_row: str  # The row that partial maps are cut from.
    caches: dict[tuple[str, bool], KeyframeCache] = field(default_factory=dict)

    def make_cases(self, row: str) -> Iterator[Case]:
        if row in partial_maps.BUILDERS:
            yield from self.make_partial_map_cases(row)
            return
        if row in SCENARIO_ROWS:
            yield from SCENARIO_ROWS[row](self)
            return
        for name in BASE_STREAMS + HARD_STREAMS * (row == "clean"):
            frames_per_image = variants.VIDEO_FRAMES_PER_IMAGE if row == "video" else 1
            yield Case(
                name,
                self.load_stream(name, row),
                partial(self.score_stream, name, frames_per_image=frames_per_image),
            )

    def load_keyframes(
        self, name: str, images: Iterable, preset: str = "default", int8: bool = True
    ) -> list[Keyframe]:
        """`images` are pairs of an id and an image. They are read only if `name` is not cached."""
        if (preset, int8) not in self.caches:
            chosen = replace(PRESETS[preset], int8=int8 and PRESETS[preset].int8)
            settings = Settings(threads=self.thread_count)
            self.caches[preset, int8] = KeyframeCache(self.cache_directory, chosen, settings)
        return self.caches[preset, int8].load_keyframes(name, images)

    def load_stream(self, name: str, variant: str = "clean", **network) -> list[Keyframe]:
        stream = Stream(self.data_directory / name)
        if variant == "clean":
            return self.load_keyframes(name, stream.read_images(), **network)
        images = variants.generate_images(stream, variant)
        return self.load_keyframes(f"{name}.whole.{variant}", images, **network)

    def score_stream(
        self, name: str, loops: Loops, frames_per_image: int = 1
    ) -> tuple[float, Loops]:
        result = score_loops(
            read_truth(self.data_directory / name),
            [
                (query // frames_per_image, match // frames_per_image, evidence)
                for query, match, evidence in loops
            ],
        )
        return result.recall, result.false

    def score_subset(self, name: str, ids: set[int], loops: Loops) -> tuple[float, Loops]:
        """Like `score_stream`, but recall counts only pairs whose frames are both in `ids`."""
        recall, false_loops = self.score_stream(name, loops)
        eligible_ids = {
            query
            for query, match in zip(
                *read_truth(self.data_directory / name).get_pairs(), strict=True
            )
            if {query, match} <= ids
        }
        return min(recall * len(self.read_revisit_ids(name)) / len(eligible_ids), 1), false_loops

    def read_revisit_ids(self, name: str) -> set[int]:
        return set(read_truth(self.data_directory / name).get_pairs()[0].tolist())

    def make_float_cases(self) -> Iterator[Case]:
        """Inference in floats, as on a GPU, on any device."""
        for name in BASE_STREAMS + HARD_STREAMS:
            keyframes = self.load_stream(name, int8=False)
            yield Case(name, keyframes, partial(self.score_stream, name))

    def make_mixed_precision_cases(self) -> Iterator[Case]:
        """First visits in floats, and revisits in int8."""
        for case in self.make_float_cases():
            revisit_ids = self.read_revisit_ids(case.column)
            revisits = [k for k in self.load_stream(case.column) if k.origin.id in revisit_ids]
            yield replace(case, keyframes=playback.replace_keyframes(case.keyframes, revisits))

    def make_imagenet_cases(self, preset: str = "imagenet") -> Iterator[Case]:
        for name in BASE_STREAMS + HARD_STREAMS:
            keyframes = self.load_stream(name, preset=preset)
            yield Case(name, keyframes, partial(self.score_stream, name), preset)

    def make_paper_cases(self) -> Iterator[Case]:
        return self.make_imagenet_cases("paper")

    def make_joined_cases(self) -> Iterator[Case]:
        """The first laps of three sites as one run. Each site has its own 10,000 ids."""
        keyframes: list[Keyframe] = []
        for site, (name, end) in enumerate(FIRST_LAP_LENGTHS.items()):
            start = keyframes[-1].travel if keyframes else 0
            keyframes += [
                _relabel_keyframe(
                    keyframe, 10_000 * site + keyframe.origin.id, start + keyframe.travel
                )
                for keyframe in self.load_stream(name)[:end]
            ]
        yield Case("three sites", keyframes, _score_site_confusion)

    def make_interrupted_cases(self) -> Iterator[Case]:
        """A first lap, then the same frames again with five of another site after every ten."""
        for name, other in permutations(FIRST_LAP_LENGTHS, 2):
            lap = self.load_stream(name)[: FIRST_LAP_LENGTHS[name]]
            other_lap = self.load_stream(other)[: FIRST_LAP_LENGTHS[other]]
            played = [(keyframe.origin.id, keyframe) for keyframe in lap]
            for block in range(min(len(lap) // 10, len(other_lap) // 5)):
                played += [
                    (1000 + keyframe.origin.id, keyframe) for keyframe in lap[10 * block :][:10]
                ]
                played += [
                    (10_000 + keyframe.origin.id, keyframe)
                    for keyframe in other_lap[5 * block :][:5]
                ]
            keyframes = [
                _relabel_keyframe(keyframe, id, step + 1)
                for step, (id, keyframe) in enumerate(played)
            ]
            yield Case(f"{name} by {other}", keyframes, _score_site_confusion)

    def make_drive_cases(self) -> Iterator[Case]:
        """Recall is the fraction of the second lap's seconds that have a true loop."""
        for seed, rate in [(0, 1), (0, 30), (1, 1), (2, 1)]:
            drive = Drive(seed=seed, rate=rate)

            def compute_score(
                loops: Loops, drive: Drive = drive, rate: int = rate
            ) -> tuple[float, Loops]:
                found = {
                    query // rate for query, match, _ in loops if drive.is_true_loop(query, match)
                }
                second_lap = {index // rate for index in range(drive.lap_start(1), len(drive))}
                false_loops = [
                    (query, match, evidence)
                    for query, match, evidence in loops
                    if not drive.is_true_loop(query, match)
                ]
                return len(found & second_lap) / len(second_lap), false_loops

            images = ((frame.id, frame.image) for frame in drive)
            keyframes = self.load_keyframes(f"drive{seed}.{rate}", images)
            yield Case(f"site {seed}, {rate} Hz", keyframes, compute_score)

    def make_site_cases(self) -> Iterator[Case]:
        """Two laps each of ten generated sites, which have one floor plan and one style."""
        for width in 160, 320:
            keyframes = []
            for seed in range(10):
                drive = Drive(seed=seed, rate=320 / width, width=width)
                images = ((frame.id, frame.image) for frame in drive)
                site = self.load_keyframes(f"site{seed}.{width}", images)
                keyframes += [
                    _relabel_keyframe(keyframe, 10_000 * seed + keyframe.origin.id, keyframe.travel)
                    for keyframe in site
                ]
            yield Case(f"{width} wide", keyframes, _score_site_confusion)

    def make_rig_cases(self) -> Iterator[Case]:
        keyframes = [
            _relabel_keyframe(keyframe, keyframe.origin.id, keyframe.travel, Track("", 0, side))
            for side in ("left", "right")
            for keyframe in self.load_stream(f"new_college_{side}")
        ]

        def compute_score(loops: Loops) -> tuple[float, Loops]:
            recall, false_loops = self.score_stream("new_college_left", loops)
            return recall, [
                loop for loop in false_loops if not any(loop[0] in ids for ids in RIG_UNLABELED_IDS)
            ]

        yield Case(
            "new_college", sorted(keyframes, key=lambda keyframe: keyframe.origin.id), compute_score
        )

    def make_restart_cases(self) -> Iterator[Case]:
        """A new session every 50 frames: no recent distractors, and a map of short tracks."""
        for name in BASE_STREAMS:
            keyframes = playback.split_into_sessions(self.load_stream(name), 50)
            yield Case(name, keyframes, partial(self.score_stream, name))

    def make_single_image_cases(self) -> Iterator[Case]:
        """Each revisit is a session of one image, which is not stored."""
        for case in self.make_cases("clean"):
            revisit_ids = self.read_revisit_ids(case.column)
            keyframes = playback.make_cold_starts(case.keyframes, revisit_ids, 1)
            yield replace(case, keyframes=keyframes, unstored_ids=revisit_ids)

    def make_cold_start_cases(self) -> Iterator[Case]:
        """The revisits are sessions of five frames. Recall is the fraction that have a loop."""
        for case in self.make_cases("clean"):
            revisit_ids = self.read_revisit_ids(case.column)
            session_count = len({frame_id // 5 for frame_id in revisit_ids})

            def compute_score(loops: Loops, case: Case = case, count: int = session_count):
                false_loops = case.compute_score(loops)[1]
                ids = {loop[0] for loop in loops if loop not in false_loops}
                found = {frame_id // 5 for frame_id in ids & self.read_revisit_ids(case.column)}
                return len(found) / count, false_loops

            keyframes = playback.make_cold_starts(case.keyframes, revisit_ids, 5)
            yield Case(case.column, keyframes, compute_score, unstored_ids=revisit_ids)

    def make_floor_cases(self) -> Iterator[Case]:
        """Near-identical floors of one tower, with no revisit."""
        name = "tower_floors"
        yield Case(
            name,
            self.load_stream(name),
            lambda loops: (math.nan, self.score_stream(name, loops)[1]),
        )

    def make_sparse_cases(self) -> Iterator[Case]:
        for name, stride in product(BASE_STREAMS, (2, 3)):
            yield self._make_subset_case(
                name, f"1/{stride}", range(0, 10_000, stride), ids_show_drops=True
            )

    def make_dropped_frame_cases(self) -> Iterator[Case]:
        """Runs of 6 to 19 frames, with 3 to 9 dropped between. With odd seeds the ids show it."""
        for name in (*BASE_STREAMS, "campus_night", "corridor"):
            count = len(self.load_stream(name))
            for seed in range(2 if count > 1000 else 16 if count < 100 else 4):
                kept_ids = playback.list_undropped_ids(count, seed)
                yield self._make_subset_case(
                    name, str(seed), kept_ids, ids_show_drops=seed % 2 == 1
                )

    def make_object_cases(self) -> Iterator[Case]:
        """A first lap in which one object recurs: a poster on the walls, or a carried load."""
        object_image = cv2.imread(str(min((self.data_directory / "rgbd_room/color").iterdir())))
        for name, kind, percent in product(
            FIRST_LAP_LENGTHS, image_variants.OBJECT_VARIANTS, (10, 30)
        ):
            draw_object = image_variants.OBJECT_VARIANTS[kind]
            lap = islice(
                Stream(self.data_directory / name).read_images(),
                min(FIRST_LAP_LENGTHS[name], 200),
            )
            images = (
                (index, draw_object(image, index, object_image, percent / 100))
                for index, image in lap
            )
            label = f"{name} {kind} {percent}%"
            keyframes = self.load_keyframes(f"{name}.{kind}.{percent}", images)
            yield Case(
                label,
                keyframes,
                lambda loops, name=name: (math.nan, self.score_stream(name, loops)[1]),
            )

    def _make_subset_case(
        self, name: str, label: str, ids: Iterable[int], ids_show_drops: bool
    ) -> Case:
        kept_ids = set(ids)
        keyframes = [
            keyframe for keyframe in self.load_stream(name) if keyframe.origin.id in kept_ids
        ]
        compute_score = partial(self.score_subset, name, kept_ids)
        return Case(f"{name} {label}", keyframes, compute_score, ids_show_drops=ids_show_drops)

    def make_partial_map_cases(self, kind: str) -> Iterator[Case]:
        for case, length, parity in product(
            self.make_cases(self.partial_map_source_row), self.segment_lengths, (0, 1)
        ):
            revisit_ids = self.read_revisit_ids(case.column)
            segment_frames = (
                length if len(case.keyframes) > 8 * max(self.segment_lengths) else length / 3
            )
            played, unstored_ids = partial_maps.BUILDERS[kind](
                case.keyframes, revisit_ids, segment_frames, parity
            )
            label = f"{case.column} {length}/{parity}"
            yield replace(case, column=label, keyframes=played, unstored_ids=unstored_ids)


SCENARIO_ROWS: dict[str, Callable[[CaseFactory], Iterator[Case]]] = {
    "floats": CaseFactory.make_float_cases,
    "mixed": CaseFactory.make_mixed_precision_cases,
    "imagenet": CaseFactory.make_imagenet_cases,
    "paper": CaseFactory.make_paper_cases,
    "joined": CaseFactory.make_joined_cases,
    "interrupted": CaseFactory.make_interrupted_cases,
    "drive": CaseFactory.make_drive_cases,
    "sites": CaseFactory.make_site_cases,
    "rig": CaseFactory.make_rig_cases,
    "restarts": CaseFactory.make_restart_cases,
    "single": CaseFactory.make_single_image_cases,
    "cold": CaseFactory.make_cold_start_cases,
    "floors": CaseFactory.make_floor_cases,
    "sparse": CaseFactory.make_sparse_cases,
    "lost": CaseFactory.make_dropped_frame_cases,
    "objects": CaseFactory.make_object_cases,
}


def _score_site_confusion(loops: Loops) -> tuple[float, Loops]:
    """Return no recall, and as false loops those that join two sites."""
    return float("nan"), [
        (query, match, evidence)
        for query, match, evidence in loops
        if query // 10_000 != match // 10_000
    ]


def _relabel_keyframe(
    keyframe: Keyframe, id: int, travel: float, track: Track | None = None
) -> Keyframe:
    return replace(keyframe, origin=Origin(track or keyframe.origin.track, id), travel=travel)
