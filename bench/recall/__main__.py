"""Print the recall table: each row is a way to play the real streams.

python bench/recall DATA [--rows clean dusk] [--cache DIRECTORY]

Features are cached, so delete the cache after any change in `denseloop_ros/features/`.
"""

import argparse
import math
from dataclasses import replace
from pathlib import Path

from rows import SCENARIO_ROWS, VARIANTS, Case, CaseFactory, Loops

from denseloop_ros.decider import LoopDecider
from denseloop_ros.presets import PRESETS
from denseloop_ros.result import Loop
from denseloop_ros.settings import Settings
from denseloop_ros.store import KeyframeStore
from denseloop_ros.training.decision import partial_maps
from denseloop_ros.training.decision.playback import assign_motion


def find_loops(case: Case) -> tuple[Loops, Loops]:
    """Return every loop at the default threshold, and those that are published at once."""
    loops, immediate_loops = [], []
    preset = PRESETS[case.preset]
    # The paper's cooldown would hide nine loops in ten.
    preset = replace(preset, tuning=replace(preset.tuning, min_cooldown_keyframes=0))
    with KeyframeStore({}) as store:
        decider = LoopDecider(store, Settings(), preset)
        for keyframe in assign_motion(case.keyframes, preset.is_trained, case.ids_show_drops):
            result = decider.decide_keyframe(keyframe)
            if result.new_view and keyframe.origin.id not in case.unstored_ids:
                store.add_keyframe(keyframe)
            loops += map(convert_loop, result.loops)
            immediate_loops += [convert_loop(result.loop)] if result.loop else []
    return loops, immediate_loops


def convert_loop(loop: Loop) -> tuple[int, int, float]:
    return loop.query_id, loop.match_id, loop.score / (1 - loop.score)


def format_case(case: Case) -> str:
    loops, immediate_loops = find_loops(case)
    recall, false_loops = case.compute_score(loops)
    text = case.column
    if not math.isnan(recall):
        text += f" {100 * recall:.1f} ({100 * case.compute_score(immediate_loops)[0]:.1f})"
    text += f" / {len(false_loops)}"
    if false_loops:
        text += " [{}>{} at {:.2f}]".format(*max(false_loops, key=lambda loop: loop[2]))
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    choices = [*VARIANTS, *SCENARIO_ROWS, *partial_maps.BUILDERS]
    parser.add_argument("--rows", nargs="+", choices=choices, default=choices)
    parser.add_argument("--cache", type=Path, default=Path("out/recall"))
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--stretches", nargs="+", type=int, default=[18, 30, 50])
    parser.add_argument(
        "--partial-of", choices=["clean", "dusk", "floats", "imagenet"], default="clean"
    )
    args = parser.parse_args()
    factory = CaseFactory(args.data, args.cache, args.threads, args.stretches, args.partial_of)
    print("Recall % (at once) / false loops [the strongest, with its evidence]")
    for row in args.rows:
        print(f"{row:12}", " | ".join(map(format_case, factory.make_cases(row))), flush=True)


if __name__ == "__main__":
    main()
