# A match between two frames of the same location. The query is the newer frame.

# The stamp and optical frame of each image. Join on these stamps: images have no id.
std_msgs/Header header
std_msgs/Header match_header

# An id counts the frames that its camera delivered in its session, from 0, keyframes or not.
# For frames sent as denseloop_ros/Keyframe, it is the sender's own id.
int64 query_id
int64 match_id

# From 0 to 1; higher is more confident.
float64 score

# A session is one continuous run of one robot. A camera is named by its topic when there are several.
string query_robot
string match_robot
int64 query_session
int64 match_session
string query_camera
string match_camera

# The number of point matches that are consistent with one geometric model.
uint32 inliers

# A pose needs a calibration, and depth, stereo or odometry. If this is false, `pose` is invalid.
bool has_pose

# The query camera's pose in the match camera's optical frame (x right, y down, z forward): it maps
# points from the query's frame to the match's. The covariance is ordered x, y, z, then rotation
# about x, y, z, for an error in the query's own frame: true = pose * exp(error).
geometry_msgs/PoseWithCovariance pose
