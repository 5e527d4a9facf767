"""Text: the tokenizer, files and document formats."""
