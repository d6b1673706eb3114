"""Turns records into tasks. No I/O, no clock and no asyncio."""
