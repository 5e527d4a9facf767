"""How commands declare their flags, and the arguments that several of them share."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal

import typer

from keras_transformer.data.selection import CorpusSelection
from keras_transformer.errors import UserError
from keras_transformer.languages.directions import LanguageRequest


def flag(usage: str, meaning: str | None = None, default: Any = None, **more: Any) -> Any:
    """A typer option. `usage` is as the manual writes it: the names, then the value, as in `--beam N`."""
    names = [word for word in usage.split() if word.startswith("-")]
    metavar = " ".join(usage.split()[len(names) :]) or None
    return typer.Option(default, *names, metavar=metavar, help=meaning, **more)


corpus_flag = functools.partial(flag, rich_help_panel="Corpus")

AnyModel = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model folder, an export or HOST:PORT/NAME.")
]
EngineName = Literal["auto", "onnx", "tensorflow"]
Quantization = Literal["float32", "int8"]
_engine_flag = functools.partial(flag, rich_help_panel="Engine")
ENGINE = _engine_flag("--engine", "auto is ONNX, the faster one, wherever it can run the model.", "auto")
QUANTIZATION = _engine_flag("--quantization", "int8 is faster still, at a small cost in quality.")
THREADS = _engine_flag("--threads N", "By default, one for each core.", min=1)
TO = flag("--to LANG", "The target language, for a model with several directions.")
FROM = flag("--from LANG", "The source language, likewise.")

# Each flag is listed under the field of `CorpusSelection` that it sets.
CORPUS_FLAGS = {
    "source": corpus_flag("--source F", "Source text, one sentence a line."),
    "target": corpus_flag("--target F", "Its translation, line for line."),
    "files": corpus_flag("--corpus F", "TSV, CSV, XLSX, JSON Lines, TMX, XLIFF, PO or a zip. Repeatable."),
    "dataset": corpus_flag("--dataset NAME", "A TensorFlow Datasets name."),
    "languages": corpus_flag("--languages SRC TGT", "Such as: en de. By default, what the files declare."),
    "encoding": corpus_flag("--encoding NAME", "Overrides the detected encoding. Such as: cp1252."),
    "columns": corpus_flag("--columns SRC TGT", "A table's two columns, by name or by number from 1."),
}


def asked_for(source: str | None, target: str | None) -> LanguageRequest:
    """--from and --to. An empty one, as an unset shell variable gives, must not pass for the default."""
    for name, language in ("--from", source), ("--to", target):
        if language is not None and not language.strip():
            raise UserError(f"{name} is empty. Give a language's code, such as de.")
    return LanguageRequest(source, target)


def with_flags_of(shared: Callable[..., None]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the keyword-only arguments of `shared` as flags. They reach it in its `**flags`."""

    def extend(command: Callable[..., None]) -> Callable[..., None]:
        own, more = (inspect.signature(one).parameters.values() for one in (command, shared))
        parameters = [one for one in own if one.kind is not one.VAR_KEYWORD]
        parameters += (one for one in more if one.kind is one.KEYWORD_ONLY)
        return _with_flags(command, parameters)

    return extend


def with_corpus_flags(command: Callable[..., None], without: Collection[str] = ()) -> Callable[..., None]:
    """Give `command` the flags that name a corpus. They reach it as one argument, `selection`."""
    fields = inspect.signature(CorpusSelection).parameters
    flags = [fields[name].replace(default=CORPUS_FLAGS[name]) for name in fields if name not in without]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        selection = CorpusSelection(**{one.name: given.pop(one.name) for one in flags})
        command(selection=selection, **given)

    parameters: list[inspect.Parameter] = []
    for own in inspect.signature(command).parameters.values():
        parameters += flags if own.name == "selection" else [own]
    return _with_flags(run, parameters)


def _with_flags(command: Any, parameters: list[inspect.Parameter]) -> Callable[..., None]:
    """typer reads a command's flags from its signature, and has no other way for commands to share them."""
    command.__signature__ = inspect.Signature(parameters)
    return command
