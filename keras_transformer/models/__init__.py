"""The Transformer, its configuration, and its weights by name."""
