"""Joins captures to sinks: the engine, checkpoints, the daemon and replay."""
