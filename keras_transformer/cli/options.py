"""How commands declare their flags, and the arguments that several of them share."""

import functools
import inspect
from collections.abc import Callable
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
EngineName = Literal["auto", "native", "onnx", "tensorflow"]
Quantization = Literal["float32", "int8"]
_engine_flag = functools.partial(flag, rich_help_panel="Engine")
ENGINE = _engine_flag("--engine", "auto is the fastest one that can run the model.", "auto")
QUANTIZATION = _engine_flag("--quantization", "int8 is faster still, at a small cost in quality.")
THREADS = _engine_flag("--threads N", "By default, one for each core.", min=1)
TO = flag("--to LANG", "The target language, for a model with several directions.")
FROM = flag("--from LANG", "The source language, likewise.")
MEMORY = flag("--memory F", "Approved translations: any corpus file or folder. Repeatable, the newest last.")

# Each flag is listed under the field of `CorpusSelection` that it sets.
CORPUS_FLAGS = {
    "source": corpus_flag("--source F", "Source text, a sentence a line, or a document, a folder or a glob."),
    "target": corpus_flag("--target F", "Its translation."),
    "files": corpus_flag("--corpus F", "A table, TMX, XLIFF, PO, MO, a folder or a quoted glob. Repeatable."),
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


def with_corpus_flags(command: Callable[..., None], **fixed: Any) -> Callable[..., None]:
    """Give `command` the flags that name a corpus. They reach it as one argument, `selection`.

    The arguments in `fixed` always have those values, and get no flag.
    """
    fields = inspect.signature(CorpusSelection).parameters
    flags = [field.replace(default=CORPUS_FLAGS[name]) for name, field in fields.items()]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        given |= fixed
        selection = CorpusSelection(**{name: given.pop(name) for name in fields})
        command(selection=selection, **given)

    parameters: list[inspect.Parameter] = []
    for own in inspect.signature(command).parameters.values():
        parameters += flags if own.name == "selection" else [own]
    # typer reads a command's flags from its signature, and has no other way for commands to share them.
    shown = [one for one in parameters if one.name not in fixed]
    run.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    return run
