"""The parameters of LibreTranslate's API, from JSON, a form or the query string, checked."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.http import parse_options_header
from werkzeug.sansio.multipart import Data, Epilogue, Field, File, MultipartDecoder, NeedData

from keras_transformer.inference.options import MAX_BEAM_SIZE
from keras_transformer.server.config import Limits
from keras_transformer.server.handling import valid_unicode
from keras_transformer.server.status import invalid

# Splitting text and parsing HTML cannot be interrupted. These keep each such step to a few seconds.
MAX_TEXT_BYTES = 1_000_000
MAX_HTML_BYTES = 200_000
MAX_TAGS = 5000

_MAX_BODY_BYTES = 4 * MAX_TEXT_BYTES  # escapes make a text three times as long
_MAX_BRACKETS = 100_000
_SPARE_FIELDS = 32  # of a form, beside its texts
_JSON_OBJECT = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")
_CODE = re.compile(r"[A-Za-z][\w-]{0,34}", re.ASCII)
_EXAMPLE = '{"q": "A dog runs.", "source": "en", "target": "de"}'

Parameters = dict[str, Any]


@dataclass(frozen=True)
class Wanted:
    """What a request to `/translate` asks for."""

    texts: list[str]
    is_list: bool
    source: str | None  # None for `auto`
    target: str
    format: str
    alternatives: int

    @classmethod
    def read(cls, parameters: Parameters, limits: Limits) -> "Wanted":
        format = parameters.get("format") or "text"
        if not isinstance(format, str) or (format := format.lower()) not in ("text", "html"):
            raise invalid("format must be 'text' or 'html'.")
        texts = _texts(parameters.get("q"), format, limits)
        source, target = _code(parameters, "source"), _code(parameters, "target")
        alternatives = parameters.get("alternatives") or 0
        if not re.fullmatch(r"[0-9]{1,9}", str(alternatives)):
            raise invalid("alternatives must be a whole number, 0 or more.")
        return cls(
            texts,
            isinstance(parameters["q"], list),
            None if source.lower() == "auto" else source,
            target,
            format,
            min(int(alternatives), MAX_BEAM_SIZE - 1),
        )


def form_parameters(form: bytes, limits: Limits) -> Parameters:
    """Those of a query string, or of a body that is encoded like one."""
    most = limits.rows + _SPARE_FIELDS
    try:
        return _gathered(parse_qsl(form.decode(), True, errors="strict", max_num_fields=most))
    except UnicodeDecodeError:
        raise invalid("The parameters are not UTF-8.") from None
    except ValueError:
        raise invalid(f"There are over {most:,} parameters. Send fewer texts at a time.") from None


def body_parameters(body: bytearray, content_type: str, limits: Limits) -> Parameters:
    if len(body) > _MAX_BODY_BYTES:
        raise invalid(f"The body is over the limit of {_MAX_BODY_BYTES:,} bytes. Send less at once.")
    if not body:
        return {}
    kind, options = parse_options_header(content_type)
    if kind.lower() == "multipart/form-data":
        try:
            return _gathered(_parts(bytes(body), options.get("boundary", ""), limits.rows + _SPARE_FIELDS))
        except (ValueError, RequestEntityTooLarge):
            raise invalid("The body is not a multipart form of UTF-8 texts.") from None
    # `curl -d` and `fetch` send JSON under other types, unless they are told.
    if kind.lower().endswith("json") or _JSON_OBJECT.match(body):
        return _json(body)
    return form_parameters(bytes(body), limits)


def _json(body: bytearray) -> Parameters:
    if body.count(b"[") + body.count(b"{") > _MAX_BRACKETS:
        raise invalid(f"The body has over {_MAX_BRACKETS:,} opening brackets. Send less at once.")
    try:
        document = json.loads(body, strict=False)  # some tools leave tabs and line breaks unescaped
    except json.JSONDecodeError as error:
        raise invalid(f"The body is not valid JSON: {error}. A request looks like {_EXAMPLE}.") from None
    except (ValueError, RecursionError):
        raise invalid("The JSON is not UTF-8, is nested too deeply, or has too long a number.") from None
    if not isinstance(document, dict):
        raise invalid(f"The body must be an object, as in {_EXAMPLE}.")
    return document


def _parts(body: bytes, boundary: str, most: int) -> Iterator[tuple[str, str]]:
    if not boundary:
        raise ValueError
    # In pieces, so that the decoder's limit is one on a part's headers, which are slow to parse.
    piece = 2048
    decoder, name, value, count = MultipartDecoder(boundary.encode(), 4 * piece), "", bytearray(), 0
    pieces = (body[start : start + piece] for start in range(0, len(body), piece))
    while not isinstance(event := decoder.next_event(), Epilogue):
        if isinstance(event, Field | File):
            name, value, count = event.name, bytearray(), count + 1
            if count > most:
                raise invalid(f"There are over {most:,} parameters. Send fewer texts at a time.")
        elif isinstance(event, Data):
            value += event.data
            if not event.more_data:
                yield name, value.decode()
        elif isinstance(event, NeedData):
            decoder.receive_data(next(pieces, None))


def _gathered(fields: Iterable[tuple[str, str]]) -> Parameters:
    """Several `q` are a list. Of any other name the last counts."""
    fields = list(fields)
    texts = [value for name, value in fields if name == "q"]
    return dict(fields) | ({"q": texts} if len(texts) > 1 else {})


def _texts(q: object, format: str, limits: Limits) -> list[str]:
    if q is None or q in ("", []):
        raise invalid(f"q is missing or empty. Give the text to translate, as in {_EXAMPLE}.")
    texts: list[Any] = q if isinstance(q, list) else [q]
    if len(texts) > limits.rows:
        raise invalid(f"q has more texts than the limit of {limits.rows:,}. Send fewer at a time.")
    if not all(isinstance(text, str) for text in texts):
        raise invalid("q must be a string, or a list of strings.")
    texts = list(map(valid_unicode, texts))
    most = min(limits.text_bytes, MAX_HTML_BYTES if format == "html" else MAX_TEXT_BYTES)
    if sum(len(text.encode()) for text in texts) > most:
        raise invalid(f"q is over the limit of {most:,} bytes of {format}. Send less at once.")
    if format == "html" and sum(text.count("<") for text in texts) > MAX_TAGS:
        raise invalid(f"q has more tags than the limit of {MAX_TAGS:,}. Send less at once.")
    return texts


def _code(parameters: Parameters, name: str) -> str:
    code = parameters.get(name)
    if not isinstance(code, str) or not _CODE.fullmatch(code.strip()):
        other = ", or auto" if name == "source" else ""
        raise invalid(f"{name} must be a language's code, such as de or pt-BR{other}.")
    return code.strip()
