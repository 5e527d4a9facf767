"""How much the server takes on, whatever the transport."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """A transport enforces `request_bytes` as it reads a request. `Service` enforces the others."""

    request_bytes: int = 32 * 2**20  # of a gRPC message or an HTTP body
    rows: int = 1000  # in one request; also TF Serving's default max_batch_size
    text_bytes: int = 8 * 2**20  # of one string; an exported translator reads its first 32 KB
    # Predict calls waiting or running. Each blocks a thread, so a transport needs more threads than this.
    requests: int = 256
    held_bytes: int = 256 * 2**20  # of the inputs of all those calls
