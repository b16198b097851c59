# Which map file a detector matches against. It is latched on <the loops' topic>/map, so that a back
# end knows whether this run's odometry origin is also the map's.

# Empty if there is no map file.
string path

# The file held keyframes when the detector started.
bool has_earlier_runs

# The detector publishes the robot's pose in that map.
bool localises

# The detector publishes the transform from the map frame to the odometry frame on /tf.
bool publishes_tf
