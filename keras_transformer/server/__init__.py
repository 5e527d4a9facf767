"""The embedded model server: TF Serving's gRPC and REST protocols, for machines without Docker."""
