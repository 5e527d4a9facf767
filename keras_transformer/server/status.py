"""Failures that a client is told about, in gRPC's status codes whatever the transport."""

from grpc import StatusCode

_BY_NUMBER = {code.value[0]: code for code in StatusCode}


class ServingError(Exception):
    """A request or a load that failed. A request's message may quote the user's text: never log it."""

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


def invalid(message: str) -> ServingError:
    return ServingError(StatusCode.INVALID_ARGUMENT, message)


def from_tensorflow(number: int, message: str) -> ServingError:
    """TensorFlow numbers its error codes as gRPC does."""
    return ServingError(_BY_NUMBER.get(number, StatusCode.UNKNOWN), message)
