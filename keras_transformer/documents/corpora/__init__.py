"""Corpora as documents are read: the text that a model gets of a pair, and pairs from translated pages."""
