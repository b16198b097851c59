std_msgs/Header header
int32 type
float64 value
