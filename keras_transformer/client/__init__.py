"""Translating with a served model, over gRPC. It needs neither TensorFlow nor Keras."""

from keras_transformer.client.api import Client

__all__ = ["Client"]
