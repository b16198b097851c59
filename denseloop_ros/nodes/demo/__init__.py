"""`make demo`: runs the installed nodes as processes, on a generated drive or a recording."""
