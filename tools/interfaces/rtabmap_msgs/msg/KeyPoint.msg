Point2f pt
float32 size
float32 angle
float32 response
int32 octave
int32 class_id
