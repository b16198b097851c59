"""Video files, and video packets on a topic."""
