"""The motion of the camera and the robot between keyframes."""
