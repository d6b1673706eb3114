"""One capture: snapshots, the watermark, revisions, device runs and filters."""
