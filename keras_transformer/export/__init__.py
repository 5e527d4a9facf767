"""Exports: the SavedModel for TF Serving, and CTranslate2."""
