"""What outlasts the process: checkpoints, the state folder and revision numbers."""
