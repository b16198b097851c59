# A frame chosen by a SLAM back end. Loops come back in the back end's own ids.

int64 id

# Its header gives the stamp and the optical frame.
sensor_msgs/Image image

# The rest is optional: leave it empty. A loop has a pose when its frames have a calibration, and
# depth or a right image, or the node has odometry.
sensor_msgs/CameraInfo camera_info

# Aligned to the image: 16UC1 in millimetres, or 32FC1 in metres.
sensor_msgs/Image depth

# The right half of a rectified stereo pair, and its calibration, whose P gives the baseline.
sensor_msgs/Image right
sensor_msgs/CameraInfo right_camera_info
