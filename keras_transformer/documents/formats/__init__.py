"""Each document format as segments of prose, and back. documents/segments.py says what one must offer."""
