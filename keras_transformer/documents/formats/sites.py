"""Which program builds a Markdown page, and the settings that decide how it reads that page.

They come from the nearest configuration above the file. That is only read as data, and never run.
"""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import yaml

_MAX_CONFIGURATION = 1_000_000  # bytes
_HUGO_SUFFIXES = ("toml", "yaml", "yml", "json")


@dataclass(frozen=True)
class Site:
    """The defaults describe a page that may be shown anywhere, such as on GitHub."""

    builder: Literal["", "mkdocs", "hugo", "docusaurus"] = ""
    is_mdx: bool = False
    slugs: str = "github"  # the rule that makes a heading's id; see headings.py
    separator: str = "-"
    keeps_case: bool = False
    has_attributes: bool = False  # whether a heading's id can be given in braces
    has_icons: bool = False  # whether `:name:` becomes a picture, which adds nothing to an id
    has_dashes: bool = False  # whether `--` becomes a dash before the id is made
    has_snippets: bool = False  # whether another file may define the page's links
    tab_ids: Literal["", "title", "heading and title"] = ""  # what a tab's id is made from, if from words
    title_in_address: Literal["never", "without a slug", "always"] = "never"


HUGO = Site("hugo", has_attributes=True, has_dashes=True)


class _Loader(yaml.BaseLoader):
    """Reads every scalar as a string. A node with a tag, such as a Python name, becomes (tag, value)."""


def _tagged(loader: yaml.BaseLoader, tag: str, node: yaml.Node) -> tuple[str, object]:
    return tag, loader.construct_mapping(node, deep=True) if isinstance(node, yaml.MappingNode) else None


for _prefix in ("!", "tag:yaml.org,2002:python/"):
    _Loader.add_multi_constructor(_prefix, _tagged)


def site_of(path: Path) -> Site:
    """The site that the page at `path` belongs to."""
    real = path.resolve()
    site: Site | None = None
    for root in real.parents:
        parts = real.relative_to(root).parts
        try:
            site = _mkdocs(root, parts) or _hugo(root, parts) or _docusaurus(root, parts)
            if site or (root / ".git").exists():
                break
        except OSError:  # such as a folder that may not be read
            break
    site = site or Site()
    return replace(site, is_mdx=True) if path.suffix.lower() == ".mdx" else site


def _mkdocs(root: Path, parts: tuple[str, ...]) -> Site | None:
    if not (path := _first_file(root, "mkdocs.yml", "mkdocs.yaml", "zensical.yml")):
        return None
    layers = [_settings(path)]
    while isinstance(parent := _get(layers[-1], "INHERIT"), str) and len(layers) < 10:
        layers.append(_settings(path := path.parent / parent))
    folder = next((one for layer in layers if isinstance(one := _get(layer, "docs_dir"), str)), "docs")
    if not root.joinpath(*parts).is_relative_to((root / folder).resolve()):
        return None
    extensions, plugins = _named(layers, "markdown_extensions"), _named(layers, "plugins")
    separator, slugify = _get(extensions, "toc", "separator"), _get(extensions, "toc", "slugify")
    function, arguments = slugify if isinstance(slugify, tuple) else ("", None)
    slugs = "pymdownx" if "pymdownx" in function else "unicode" if "unicode" in function else "python"
    tabs = _get(extensions, "tabbed")
    tab_ids: Any = "heading and title" if _get(tabs, "combine_header_slug") in ("true", "True") else "title"
    is_post = "blog" in plugins and "posts" in parts
    return Site(
        "mkdocs",
        slugs=slugs,
        separator=separator if isinstance(separator, str) else "-",
        keeps_case="cased" in function or (function.endswith("slugs.slugify") and not _case(arguments)),
        has_attributes="attr_list" in extensions or "extra" in extensions,
        has_icons="emoji" in extensions,
        has_snippets="snippets" in extensions,
        tab_ids=tab_ids if _get(tabs, "slugify") else "",
        title_in_address="without a slug" if is_post else "never",
    )


def _case(arguments: object) -> bool:
    return _get(arguments, "kwds", "case") in ("lower", "lower-ascii", "fold")


def _named(layers: list[object], key: str) -> dict[str, object]:
    """MkDocs's extensions or plug-ins, by the last part of their names. They come as a list or a mapping."""
    found: dict[str, object] = {}
    for layer in reversed(layers):
        listed = _get(layer, key)
        for entry in listed if isinstance(listed, list) else [listed]:
            for name, options in entry.items() if isinstance(entry, dict) else [(entry, None)]:
                if isinstance(name, str):
                    found[re.split("[./]", name)[-1]] = options
    return found


def _hugo(root: Path, parts: tuple[str, ...]) -> Site | None:
    def find(folder: Path, *stems: str) -> Path | None:
        return _first_file(folder, *(f"{stem}.{suffix}" for stem in stems for suffix in _HUGO_SUFFIXES))

    defaults = root / "config" / "_default"
    if not (path := find(root, "hugo", "config") or find(defaults, "hugo", "config")):
        return None
    settings = _settings(path)
    if not (parts[0].startswith("content") or parts[0] == _get(settings, "contentDir")):
        return None
    markup, permalinks = (
        _settings(own) if (own := find(defaults, name)) else _get(settings, name)
        for name in ("markup", "permalinks")
    )
    parser = _get(markup, "goldmark", "parser")
    slugs = _get(parser, "autoIDType") or _get(parser, "autoHeadingIDType")
    typographer = _get(markup, "goldmark", "extensions", "typographer")
    patterns = " ".join(_permalinks(permalinks, {"/", "pattern", *parts}))
    site = replace(
        HUGO,
        slugs=slugs if slugs in ("github-ascii", "blackfriday") else "github",
        has_attributes=_get(parser, "attribute", "title") not in (False, "false"),
        has_dashes=typographer not in (False, "false") and _get(typographer, "disable") not in (True, "true"),
    )
    if ":title" in patterns:
        return replace(site, title_in_address="always")
    return replace(site, title_in_address="without a slug") if re.search(r":slug\b", patterns) else site


def _permalinks(table: object, sections: set[str], depth: int = 0) -> Iterator[str]:
    """The patterns of addresses that may apply to a page in these sections."""
    for entry in table if isinstance(table, list) else [table]:
        for section, value in entry.items() if isinstance(entry, dict) else ():
            if isinstance(value, str) and section in sections:
                yield value
            elif depth == 0:
                yield from _permalinks(value, sections, 1)


def _docusaurus(root: Path, parts: tuple[str, ...]) -> Site | None:
    names = [f"docusaurus.config.{suffix}" for suffix in ("js", "ts", "mjs", "cjs", "mts")]
    path = _first_file(root, *names) if len(parts) > 1 else None  # A README beside it is not a page.
    if not (path := path or (_first_file(root / "website", *names) if parts[0] == "docs" else None)):
        return None
    text = _text(path)
    return Site(
        "docusaurus",
        is_mdx=not re.search(r"""\bformat:\s*['"](?:detect|md)['"]""", text),
        keeps_case=bool(re.search(r"\bmaintainCase:\s*true", text)),
        has_attributes=True,
    )


def _first_file(folder: Path, *names: str) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _text(path: Path) -> str:
    if not path.is_file() or path.stat().st_size > _MAX_CONFIGURATION:
        return ""
    return path.read_text("utf-8-sig", "replace")


def _settings(path: Path) -> object:
    return _parsed(_text(path), path.suffix)


@lru_cache(maxsize=16)
def _parsed(text: str, suffix: str) -> object:
    """None for a damaged file, which leaves the builder's defaults. The builder will report it."""
    try:
        return tomllib.loads(text) if suffix == ".toml" else yaml.load(text, _Loader)
    except (tomllib.TOMLDecodeError, yaml.YAMLError, RecursionError):
        return None


def _get(settings: object, *keys: str) -> Any:
    """A nested setting, or None. Hugo ignores the case of keys."""
    for key in keys:
        entries = settings.items() if isinstance(settings, dict) else ()
        settings = next((value for name, value in entries if str(name).lower() == key.lower()), None)
    return settings
