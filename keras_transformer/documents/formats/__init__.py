"""Each document format as segments of prose, and back. Each subclasses `segments.Document`."""
