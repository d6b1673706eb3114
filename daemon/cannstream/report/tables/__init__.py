"""Flat tables of single events, for Parquet files and Python."""
