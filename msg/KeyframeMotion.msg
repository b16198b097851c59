# How a camera moved up to one keyframe. A detector publishes one for every keyframe, on
# <the loops' topic>/motion, before that keyframe's loops.

# The image's stamp and optical frame, and its id, robot, session and camera, as in LoopClosure.
std_msgs/Header header
int64 id
string robot
int64 session
string camera

# The id of this camera's previous keyframe in the session. `has_previous` is false for the first.
bool has_previous
int64 previous_id

# The view change since the previous keyframe. At 1, most of the view has been replaced.
float64 view_change

# This camera's pose in the previous keyframe's optical frame, from the images alone. Its covariance
# is as in LoopClosure. If `has_step` is false, tracking failed and `step` is invalid.
bool has_step
geometry_msgs/PoseWithCovariance step
uint32 inliers

# If tracking failed: the step that was assumed, through which the next keyframe may be tracked.
bool has_assumed_step
geometry_msgs/Pose assumed_step

# Depth or stereo measured the step's length. Otherwise its scale is the odometry's.
bool has_scale

# The fraction of the previous keyframe's landmarks that were expected in view.
float64 visible_fraction

# Most inliers were last seen before the previous keyframe, as after an occlusion.
bool skips_previous

# The view continues the previous keyframe's.
bool is_view_continuous

# The median depth of the landmarks in meters, or 0 if there are none.
float64 scene_depth

# Increments when the robot seems to have been carried.
int64 segment

# The detector had odometry for this keyframe, and so has checked its loops against it. Keyframes
# with the same `odometry_segment` are joined by that odometry, without a reset, slip or kidnap.
bool has_odometry
int64 odometry_segment

# The optical frame's pose in the base frame, if the detector was given it.
bool has_extrinsics
geometry_msgs/Pose extrinsics
