"""What runs a model on text."""
