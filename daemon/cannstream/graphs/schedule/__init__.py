"""What decides how a fusion group would be scheduled, read from the kernel graph that it lowers to."""
