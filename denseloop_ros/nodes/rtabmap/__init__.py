"""The node that bridges to RTAB-Map."""
