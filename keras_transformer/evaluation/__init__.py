"""Scores, and the comparison of two models."""
