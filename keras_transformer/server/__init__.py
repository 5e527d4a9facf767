"""The embedded model server: TF Serving's gRPC protocol, for machines without Docker."""
