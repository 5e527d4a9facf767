"""The page as one document, because a browser cannot send an API key when it fetches a script or a style."""

import base64
import hashlib
import re
from importlib.resources import files
from typing import NamedTuple

_SCRIPTS = (
    "dom.js",
    "request.js",
    "parts.js",
    "languages.js",
    "view.js",
    "main.js",
)  # each after its imports
# The modules become one, so their top-level names must differ.
_BETWEEN_MODULES = re.compile(r'^import [^;]* from "\./\w+\.js";\n|^export ', re.MULTILINE)


class Page(NamedTuple):
    """The document, and the Content-Security-Policy that allows its own script and style, and no other."""

    html: str
    policy: str


def assemble() -> Page:
    script = _BETWEEN_MODULES.sub("", "\n".join(map(_read, _SCRIPTS)))
    style, icon = _read("style.css"), base64.b64encode(_read("icon.svg").encode()).decode()
    parts = {"script": script, "style": style, "icon": f"data:image/svg+xml;base64,{icon}"}
    return Page(
        re.sub(r"\{\{(\w+)\}\}", lambda found: parts[found[1]], _read("index.html")),
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'",
    )


def _read(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
