"""Exports: the SavedModel for TF Serving, ONNX and CTranslate2."""
