"""Beam search, constraints and sampling, over ids and in TensorFlow ops. It knows no model and no text."""
