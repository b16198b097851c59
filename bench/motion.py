"""Drive generated sites with random extrinsics, rates, stops, spins, reversals and dropped frames.

python bench/motion.py [--seeds 60]
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from denseloop_ros import LoopDetector
from tools.scenarios.random_trajectory import REVISIT_COUNT, RandomTrajectory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=60)
    parser.add_argument("--first", type=int, default=100)
    args = parser.parse_args()
    totals = Counter()
    for seed in range(args.first, args.first + args.seeds):
        trajectory = RandomTrajectory(seed)
        with LoopDetector(threads=1) as detector:
            results = list(detector.run(trajectory))
        loops = [result.loop for result in results if result.loop]
        false_loops, stationary_loops, missed_count = trajectory.count_faults(loops)
        totals.update(
            frames=len(results),
            loops=len(loops),
            false=len(false_loops),
            idle=len(stationary_loops),
        )
        totals.update(revisits=REVISIT_COUNT, missed=missed_count)
        examples = [
            (loop.query_id, loop.match_id, round(loop.score, 2))
            for loop in false_loops + stationary_loops
        ]
        angles = "yaw {:.0f}, pitch {:.0f}, roll {:.0f}".format(*trajectory.angles_deg)
        print(
            f"seed {seed}: {trajectory.step_m:.2f} m a frame, {angles}, "
            f"odometry {trajectory.has_odometry}: "
            f"{len(loops)} loops, {len(false_loops)} false, {len(stationary_loops)} idle, "
            f"{missed_count} missed",
            *examples[:4],
            flush=True,
        )
    print(", ".join(f"{count} {name}" for name, count in totals.items()))


if __name__ == "__main__":
    main()
