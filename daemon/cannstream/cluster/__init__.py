"""The analysis across ranks, with its Kafka consumer."""
