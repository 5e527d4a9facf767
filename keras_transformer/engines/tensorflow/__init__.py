"""The text-to-text graph of the SavedModel, and all tuning for TensorFlow's kernels."""
