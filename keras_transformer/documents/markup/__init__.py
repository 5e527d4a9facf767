"""Carrying a segment's tags and placeholders into its translation, by word alignment."""
