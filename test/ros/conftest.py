import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

if not find_spec("rclpy"):
    collect_ignore_glob = ["*"]
sys.path.append(str(Path(__file__).parents[1] / "io"))  # For its encoders.


@pytest.fixture
def domain(tmp_path):
    """A ROS 2 domain for one test. Every process started in it ends with the test."""
    from ros_domain import RosTestDomain

    with RosTestDomain(tmp_path) as domain:
        yield domain
