"""Corpora: reading, cleaning and batching."""
