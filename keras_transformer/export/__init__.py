"""Exports: the SavedModel for TF Serving."""
