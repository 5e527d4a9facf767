"""A translation memory: approved translations, the index that finds them, and fitting them to a new text."""
