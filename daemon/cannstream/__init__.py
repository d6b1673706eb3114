"""Follows Ascend CANN profiler captures live and publishes task events."""
