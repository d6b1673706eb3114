"""Reads events back from files, pipes and Kafka."""
