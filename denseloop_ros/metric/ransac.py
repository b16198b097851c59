"""OpenCV's RANSAC parameters for an initial motion. The seed is fixed, so it is deterministic."""

from typing import Any

import cv2
import numpy as np

from denseloop_ros.metric.pose_refinement import compute_median

_MAX_ITERATIONS = 100  # More iterations find no more poses, and make each failure slower.


def make_ransac_parameters(thresholds: np.ndarray) -> Any:
    """Use the median of `thresholds`, each match's inlier limit in normalized coordinates.

    Local optimization is off, because the caller refines the result.
    """
    parameters = cv2.UsacParams()
    parameters.threshold, parameters.confidence = float(compute_median(thresholds)), 0.999
    parameters.maxIterations, parameters.loMethod = _MAX_ITERATIONS, cv2.LOCAL_OPTIM_NULL
    return parameters
