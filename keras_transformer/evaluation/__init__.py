"""Scores, the comparison of two models, and pictures."""
