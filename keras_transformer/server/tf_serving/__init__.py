"""TF Serving's gRPC and REST APIs."""
