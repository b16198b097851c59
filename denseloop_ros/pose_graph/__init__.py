"""One pose graph over all sessions. It decides which loops are possible, and gives every pose."""
