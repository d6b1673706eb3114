"""One capture's steps, collective times and findings."""
