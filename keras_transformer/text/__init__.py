"""Text: tokenizers, and the rules for words and sentences."""
