"""Finds captures, follows their slices, and decodes records, names and clocks."""
