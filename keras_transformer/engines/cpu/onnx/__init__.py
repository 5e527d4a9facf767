"""The network on ONNX Runtime: writing its graphs, and running them."""
