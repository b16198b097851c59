"""Place recognition: retrieval, verification and the loop decision for each keyframe."""
