"""Findings across ranks. docs/cluster.md gives the method, and what it cannot see."""
