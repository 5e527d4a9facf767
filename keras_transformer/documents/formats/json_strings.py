"""The strings of a JSON file with their places, so that they can be replaced and the rest left as it is."""

import json
import re
from functools import cache
from typing import NamedTuple

from keras_transformer.errors import UserError
from keras_transformer.files.reading import MAX_DEPTH

_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_STRING_OR_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*[\s\S]*?(?:\*/|\Z)")
_TOKEN = re.compile(rf"({_STRING})(\s*:)?|[\[\]{{}},]")


class JsonString(NamedTuple):
    """A string that is a value, and the keys that lead to it. In an array, the key is the index."""

    path: tuple[str | int, ...]
    text: str
    start: int
    end: int
    line: int
    key_span: tuple[int, int]  # where its key is, if it is in an object

    @property
    def key(self) -> str:
        """The nearest key above it, or the empty string."""
        return next((key for key in reversed(self.path) if isinstance(key, str)), "")


def literal(text: str) -> str:
    # Half of a surrogate pair can only be written as an escape.
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()


def read_strings(text: str, name: object) -> tuple[list[JsonString], object]:
    """The string values, in their order, and the whole file's value."""
    # Chrome and many editors allow comments.
    text = _STRING_OR_COMMENT.sub(lambda match: match[1] or re.sub(".", " ", match[0]), text)
    found = []
    path: list[str | int] = []
    line, at, key_span = 1, 0, (0, 0)
    for token in _TOKEN.finditer(text):
        line, at = line + text.count("\n", at, token.start()), token.start()
        if token[0] in "[{":
            path.append(0)
            if len(path) > MAX_DEPTH:
                raise UserError(f"{name}, line {line}: it is nested more than {MAX_DEPTH} deep. Flatten it.")
        elif token[0] in "]}":
            del path[-1:]
        elif token[0] == ",":
            if path and isinstance(path[-1], int):
                path[-1] += 1
        elif token[2]:
            path[-1:], key_span = [token[1]], token.span(1)
        else:
            found.append((tuple(path), token, line, key_span))
    try:
        data = json.loads(text, parse_int=float)  # an int of many digits takes quadratic time
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        if cause == "Invalid control character" and text[error.pos] == "\n":
            cause = "Unterminated string"
        raise UserError(
            f"{name}, line {error.lineno}: this is not valid JSON ({cause}, column {error.colno}). "
            "Correct it there, or at the end of the line before."
        ) from None
    decoded = cache(json.loads)
    return [
        JsonString(
            tuple(decoded(key) if isinstance(key, str) else key for key in keys),
            json.loads(token[1]),
            *token.span(),
            line,
            key_span,
        )
        for keys, token, line, key_span in found
    ], data
