std_msgs/Header header
string landmark_frame_id
int32 id
float32 size
geometry_msgs/PoseWithCovariance pose
