"""API keys: reading them from a file, and checking the one that a request carries."""

import hashlib
import hmac
import re
from collections.abc import Iterable
from pathlib import Path

from grpc import StatusCode

from keras_transformer.errors import UserError
from keras_transformer.files.reading import read_text
from keras_transformer.server.core.status import ServingError

_MAX_FILE_BYTES = 2**20
_KEY = re.compile(r"[!-~]{1,1000}")  # what both an HTTP header and gRPC's metadata can carry


class Keys:
    """The hashes of the server's API keys. A server with no keys accepts every request."""

    def __init__(self, keys: Iterable[str] = ()) -> None:
        self._digests = [_digest(key) for key in keys]

    def __bool__(self) -> bool:
        return bool(self._digests)

    @classmethod
    def read(cls, path: str | Path) -> "Keys":
        """Read a file with one key on each line. Blank lines, and those that start with #, are skipped."""
        lines = enumerate(map(str.strip, read_text(path, max_bytes=_MAX_FILE_BYTES).split("\n")), 1)
        keys = {number: line for number, line in lines if line and not line.startswith("#")}
        if not keys:  # a server with no keys would be open to everyone
            raise UserError(
                f"{path} holds no API key. Write one on each line, as from `openssl rand -hex 32`."
            )
        for number, key in keys.items():
            if not _KEY.fullmatch(key):
                raise UserError(
                    f"{path}, line {number}: a key is up to 1,000 ASCII letters, digits and signs, without "
                    "spaces. Give each key and each comment a line of its own."
                )
        return cls(keys.values())

    def check(self, key: str | None) -> None:
        """Raise UNAUTHENTICATED unless `key` is valid. The comparison takes constant time."""
        if not self:
            return
        if not key:
            message = "This server needs an API key. Send it in the header 'authorization: Bearer KEY'."
            raise ServingError(StatusCode.UNAUTHENTICATED, message)
        given = _digest(key)
        if not sum(hmac.compare_digest(given, known) for known in self._digests):  # `any` would stop early
            raise ServingError(StatusCode.UNAUTHENTICATED, "The API key is not one of this server's.")


def bearer(authorization: str | None) -> str | None:
    """The key in the value of an `authorization` header."""
    scheme, _, key = (authorization or "").strip().partition(" ")
    return key.strip() if scheme.lower() == "bearer" else None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()
