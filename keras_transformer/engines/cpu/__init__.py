"""The fast engine: the model on ONNX Runtime, and the search in NumPy. It needs neither Keras nor TensorFlow.

It behaves as the TensorFlow graph does, which is the reference. To read it, start at engine.py.
"""
