"""Loop detection between robots. It is independent of ROS: a `PeerTransport` sends the requests."""
