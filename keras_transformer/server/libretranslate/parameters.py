"""The parameters of LibreTranslate's API, from JSON, a form or the query string, checked."""

import asyncio
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

from aiohttp import BodyPartReader, MultipartReader, StreamReader
from aiohttp.base_protocol import BaseProtocol
from aiohttp.helpers import parse_mimetype
from aiohttp.http import HttpProcessingError

from keras_transformer.checks import well_formed
from keras_transformer.inference.options import MAX_BEAM_SIZE
from keras_transformer.server.core.config import Limits
from keras_transformer.server.core.status import ServingError, invalid

# Splitting text and parsing HTML cannot be interrupted. These limits keep each step to a few seconds.
MAX_TEXT_BYTES = 1_000_000
MAX_HTML_BYTES = 200_000
MAX_TAGS = 5000

_MAX_BODY_BYTES = 4 * MAX_TEXT_BYTES  # escapes make a text three times as long
_MAX_BRACKETS = 100_000
_SPARE_FIELDS = 32  # A form may have this many fields beside its texts.
_CHUNK_BYTES = 8192  # A multipart body is read in chunks of this size.
_JSON_OBJECT = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")
_CODE = re.compile(r"[A-Za-z][\w-]{0,34}", re.ASCII)
_EXAMPLE = '{"q": "A dog runs.", "source": "en", "target": "de"}'

Parameters = dict[str, Any]


@dataclass(frozen=True)
class TranslateRequest:
    """What a request to `/translate` asks for."""

    texts: list[str]
    is_list: bool
    source: str | None  # None for `auto`
    target: str
    format: str
    alternatives: int

    @classmethod
    def read(cls, parameters: Parameters, limits: Limits) -> "TranslateRequest":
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


def text_to_detect(parameters: Parameters, limits: Limits) -> str:
    """The `q` of a request to `/detect`. As in LibreTranslate, a list counts as one text."""
    return "\n".join(_texts(parameters.get("q"), "text", limits))


def form_parameters(form: bytes, limits: Limits) -> Parameters:
    """The parameters in a query string, or in a body that is encoded like one."""
    most = limits.rows + _SPARE_FIELDS
    try:
        return _gathered(parse_qsl(form.decode(), True, errors="strict", max_num_fields=most))
    except UnicodeDecodeError:
        raise invalid("The parameters are not UTF-8.") from None
    except ValueError:
        raise _too_many(most) from None


def body_parameters(body: bytearray, content_type: str, limits: Limits) -> Parameters:
    if len(body) > _MAX_BODY_BYTES:
        raise invalid(f"The body is over the limit of {_MAX_BODY_BYTES:,} bytes. Send less at once.")
    if not body:
        return {}
    kind = content_type.partition(";")[0].strip().lower()
    if kind == "multipart/form-data":
        try:
            return _gathered(asyncio.run(_parts(bytes(body), content_type, limits.rows + _SPARE_FIELDS)))
        except (ValueError, RuntimeError, AssertionError, HttpProcessingError):  # aiohttp raises all four
            raise invalid("The body is not a multipart form of UTF-8 texts.") from None
    # `curl -d` and `fetch` send JSON under other types, unless they are told.
    if kind.endswith("json") or _JSON_OBJECT.match(body):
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


async def _parts(body: bytes, content_type: str, most: int) -> list[tuple[str, str]]:
    """A multipart form's fields. aiohttp reads only streams, so the body goes back into one."""
    boundary = re.escape(parse_mimetype(content_type).parameters.get("boundary", "").encode())
    if not re.search(rb"(?m)^--%s(--)?\s*?\n" % boundary, body[:_CHUNK_BYTES] + b"\n"):
        raise ValueError("a long preamble would be slow to skip")
    stream = StreamReader(BaseProtocol(asyncio.get_running_loop()), len(body))
    for start in range(0, len(body), _CHUNK_BYTES):  # the reader copies its current chunk for every part
        stream.feed_data(body[start : start + _CHUNK_BYTES])
    stream.feed_eof()
    fields: list[tuple[str, str]] = []
    async for part in MultipartReader({"Content-Type": content_type}, stream):
        if not isinstance(part, BodyPartReader):
            raise ValueError("the form is nested")
        if len(fields) == most:
            raise _too_many(most)
        fields.append((part.name or "", (await part.read()).decode()))
    return fields


def _too_many(most: int) -> ServingError:
    return invalid(f"There are over {most:,} parameters. Send fewer texts at a time.")


def _gathered(fields: Iterable[tuple[str, str]]) -> Parameters:
    """A repeated `q` becomes a list. For any other name, the last value is kept."""
    fields = list(fields)
    texts = [value for name, value in fields if name == "q"]
    return dict(fields) | ({"q": texts} if len(texts) > 1 else {})


def _texts(q: object, format: str, limits: Limits) -> list[str]:
    if q is None or q in ("", []):
        raise invalid(f"q is missing or empty. Give the text, as in {_EXAMPLE}.")
    texts: list[Any] = q if isinstance(q, list) else [q]
    if len(texts) > limits.rows:
        raise invalid(f"q has more texts than the limit of {limits.rows:,}. Send fewer at a time.")
    if not all(isinstance(text, str) for text in texts):
        raise invalid("q must be a string, or a list of strings.")
    texts = list(map(well_formed, texts))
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
