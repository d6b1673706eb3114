"""The loops of `run` and `replay`, the captures that they know, and their workers."""
