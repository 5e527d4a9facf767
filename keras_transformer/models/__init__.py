"""The Transformer and its configuration."""

from importlib import import_module

import_module("keras_transformer.layers")
import_module("keras_transformer.models.transformer")  # registers it, and the classes it is compiled with
