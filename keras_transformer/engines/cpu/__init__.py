"""The fast engine: text and the search in Python, over a network on ONNX Runtime. It needs no TensorFlow.

It behaves as the TensorFlow graph does, which is the reference. To read it, start at engine.py.
"""
