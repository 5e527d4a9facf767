"""Failures that a client is told about, in gRPC's status codes whatever the transport."""

import logging
import traceback

from grpc import StatusCode

logger = logging.getLogger(__name__)


class ServingError(Exception):
    """A request or a load that failed. A request's message may quote the user's text: never log it."""

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


def invalid(message: str) -> ServingError:
    return ServingError(StatusCode.INVALID_ARGUMENT, message)


def cancelled() -> ServingError:
    return ServingError(StatusCode.CANCELLED, "The client has gone.")


def unloaded() -> ServingError:
    return ServingError(StatusCode.UNAVAILABLE, "This version has been unloaded.")


def deadline_exceeded() -> ServingError:
    return ServingError(
        StatusCode.DEADLINE_EXCEEDED,
        "The deadline passed before there was an answer. Send less at once, or raise the call's timeout or "
        "the server's --rest_api_timeout_in_ms and --max_request_seconds.",
    )


def unexpected(error: Exception, doing: str) -> ServingError:
    """Log a bug of ours, with its place and without its message, which may quote the user's text."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("%s while %s:\n%s", type(error).__name__, doing, frames)
    return ServingError(StatusCode.INTERNAL, f"{type(error).__name__}: {error}")
