"""Decoding: beam search and the text-to-text graph."""
