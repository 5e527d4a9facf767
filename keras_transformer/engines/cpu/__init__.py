"""The fast engine: text and the search in Python, over a network on our own kernels or on ONNX Runtime.

It needs no TensorFlow, which cannot match its speed: without XLA it fuses none of a step's small ops, and its
portable int8 product is slower than float32.

It behaves as the TensorFlow graph does, which is the reference. To read it, start at engine.py.
"""
