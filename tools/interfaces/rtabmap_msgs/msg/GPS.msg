float64 stamp
float64 longitude
float64 latitude
float64 altitude
float64 error
float64 bearing
