# The data needed to verify one keyframe, in addition to its entry in FleetHashes.

int64 key
int64 id
int64 stamp_ns
string optical_frame

# Named arrays in the safetensors format, as in a map file. A thumbnail is included only if the
# sender has `share_thumbnails` set.
uint8[] details
