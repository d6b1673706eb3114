"""Kafka's protocol: connections, the producer, record batches and topics."""
