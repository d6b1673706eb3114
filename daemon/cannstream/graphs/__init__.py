"""Analyses of the Graph Engine's dumps. Nothing here is on the daemon's path."""
