"""Conclusions from events: steps, findings on one node, and findings across ranks."""
