"""Delivers encoded events to standard output, a file or Kafka."""
