"""The event types, their encodings, and reading them back."""
