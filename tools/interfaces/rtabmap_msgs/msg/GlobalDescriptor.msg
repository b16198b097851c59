std_msgs/Header header
int32 type
uint8[] info
uint8[] data
