"""Things to look at: a timeline for Perfetto, and a live terminal view."""
