"""Answers about a finished job: where its time went, as text, a page or tables, and what changed between two runs."""
