# The hashes of a range of one robot's keyframes. A message with no hashes is a heartbeat.

string robot

# A random id, new each time the node starts. Keys are valid only within one run.
uint64 run

# A digest of the message format and of the model that computed the hashes. It must match on peers.
string model

# This holds every shared keyframe with start <= key < end. All the robot's keys are < latest.
int64 start
int64 end
int64 latest

# One entry per keyframe, by ascending key. `travels` is the cumulative view change along the
# keyframe's session and camera.
int64[] keys
int64[] sessions
string[] cameras
float64[] travels

# 128 bytes per keyframe.
uint8[] hashes
