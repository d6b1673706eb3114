"""A simulated job that writes captures in the real format, for the demo and for tests."""
