"""TF Serving's messages and tensors, for the client and the server. It needs no TensorFlow."""
