"""The `translate` command."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from keras_transformer.cli import options, remote
from keras_transformer.cli.glossary import read_glossary
from keras_transformer.cli.output import json_line
from keras_transformer.cli.startup import import_frameworks
from keras_transformer.cli.streams import Input, check_output, open_output
from keras_transformer.data.report import excerpt
from keras_transformer.decoding.settings import checked_options
from keras_transformer.errors import UserError
from keras_transformer.progress import Progress, say
from keras_transformer.text.documents.document import (
    MAX_SEGMENT,
    Document,
    check_output_kind,
    document_kind,
    read_document,
)
from keras_transformer.text.encodings import check_encoding, decode
from keras_transformer.text.files import line_batches

if TYPE_CHECKING:
    from keras_transformer.decoding.results import Translation

_Search = Callable[[list[str]], "list[Translation]"]

_BATCH_LINES = 512
_BATCH_CHARACTERS = 200_000
_SAMPLING = "Sampling"
_TITLE = "Translating"
_CUT_SHORT = "the text, its translation or a glossary term is cut short at a limit"


def translate(
    model: Annotated[str, typer.Argument(help="A model folder; with --server, a served model's name.")],
    file: Annotated[
        Path | None, typer.Argument(help="Text, SRT, WebVTT or PO. By default, standard input.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="F", help="Write here, not to standard output.")
    ] = None,
    beam: Annotated[int | None, typer.Option(min=1, help="Beam size. By default, the model's.")] = None,
    n_best: Annotated[
        int | None, typer.Option(min=1, help="Give this many translations of each line, tab-separated.")
    ] = None,
    length_penalty: Annotated[
        float | None, typer.Option(min=0, help="The paper's alpha. By default, the model's.")
    ] = None,
    max_length: Annotated[
        int | None, typer.Option(min=1, help="Longest translation, in pieces. By default, the input's + 50.")
    ] = None,
    no_repeat_ngram: Annotated[
        int | None, typer.Option(metavar="N", help="Never repeat a run of N pieces in a sentence.")
    ] = None,
    split: Annotated[bool, typer.Option(help="Translate a line sentence by sentence.")] = True,
    glossary: Annotated[
        Path | None, typer.Option(metavar="F", help="Two columns: source terms, and their translations.")
    ] = None,
    languages: Annotated[
        tuple[str, str] | None, typer.Option(metavar="SRC TGT", help="The glossary's direction.")
    ] = None,
    columns: Annotated[
        tuple[str, str] | None, typer.Option(metavar="SRC TGT", help="The glossary's columns.")
    ] = None,
    target_prefix: Annotated[
        str | None, typer.Option(metavar="TEXT", help="How every translation begins.")
    ] = None,
    align: Annotated[
        bool, typer.Option("--align", help="Add each word's confidence and source to --json.")
    ] = False,
    sample: Annotated[
        bool, typer.Option("--sample", help="Draw a random translation.", rich_help_panel=_SAMPLING)
    ] = False,
    temperature: Annotated[float | None, typer.Option(help="Default: 1.", rich_help_panel=_SAMPLING)] = None,
    top_k: Annotated[
        int | None, typer.Option(help="Draw from this many best pieces.", rich_help_panel=_SAMPLING)
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(help="Draw from the best pieces with this share.", rich_help_panel=_SAMPLING),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Default: 0.", rich_help_panel=_SAMPLING)] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Write JSON Lines with translation, score and truncated.")
    ] = False,
    encoding: options.Encoding = None,
    server: remote.Address = None,
    model_version: remote.Version = None,
    timeout: remote.Timeout = None,
    tls: remote.Tls = False,
    cacert: remote.Authority = None,
    cert: remote.Certificate = None,
    key: remote.Key = None,
) -> None:
    """Translate text line for line, or subtitles or a gettext catalogue in their own format."""
    if encoding:
        check_encoding(encoding)
    source = Input(file)
    output = None if str(output) == "-" else output
    check_output(output, source)
    if output and glossary and output.exists() and glossary.exists() and output.samefile(glossary):
        raise UserError(f"{output} is the glossary. Name another file with -o.")
    if (languages or columns) and not glossary:
        raise UserError("--languages and --columns describe a --glossary. A model has one direction.")
    drawing = checked_options(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    settings = checked_options(
        beam_size=beam, length_penalty=length_penalty, max_length=max_length, no_repeat_ngram=no_repeat_ngram
    )
    checked_options(n_best=n_best)
    if drawing and not sample:
        raise UserError("--temperature, --top-k, --top-p and --seed need --sample.")
    if sample and (settings or n_best or glossary or target_prefix or align or not split):
        raise UserError("--sample takes only --temperature, --top-k, --top-p and --seed. Drop the others.")
    as_json |= align
    if not server and (model_version or timeout is not None or tls or cacert or cert or key):
        raise UserError("--model-version, --timeout, --tls, --cacert, --cert and --key need --server.")
    connection = remote.client_options(model_version, timeout, tls, cacert, cert, key)

    def load() -> _Search:
        translator = _translator(model, server, **connection)
        if sample:
            return partial(translator.sample, **drawing)
        stored = getattr(translator, "languages", None)
        terms = glossary and read_glossary(glossary, encoding, stored, languages, columns)
        controls = {"split": split, "glossary": terms, "target_prefix": target_prefix, "align": align}
        return partial(translator.search, n_best=n_best or 1, **settings, **controls)

    # A file's faults are found before the slow load; a stream may stay silent until the model is ready.
    search = None if source.file else load()
    if kind := document_kind(source.name, source.suffix, source.head()):
        if as_json or n_best or target_prefix:
            raise UserError(
                f"{source.name} is {kind}, but --json, --align, --n-best and --target-prefix need plain text."
            )
        if output:
            check_output_kind(kind, output, output.suffix)
        document = read_document(kind, source.chunks(), source.name, encoding)
        search = search or load()
        with open_output(output) as stream:
            _translate_document(document, source.name, search, stream)
    else:
        total = sum(map(len, _lines(source, encoding))) if source.file else None
        search = search or load()
        on_screen = output is None and sys.stdout.isatty()  # then the results are the progress
        progress = Progress(_TITLE, total) if total and not on_screen else None
        ranked = n_best is not None
        show = (
            partial(_json, alternatives=ranked, words=align)
            if as_json
            else partial(_plain, alternatives=ranked)
        )
        done = 0
        with open_output(output) as stream, progress or nullcontext():
            for results in _translate_lines(_lines(source, encoding), source.name, search):
                stream.writelines(map(show, results))
                stream.flush()
                done += len(results)
                if progress:
                    progress.update(done, log=done == total)


def _translator(model: str, server: str | None, **connection: Any) -> Any:
    if not server and not Path(model).is_dir():
        raise UserError(
            f"{model} is not a model folder. Name a folder that `train` or `import` wrote, "
            "or a served model with --server HOST:PORT."
        )
    import_frameworks()
    if server:
        from keras_transformer.client import Client

        return Client(server, model, **connection)
    from keras_transformer.translator import Translator

    return Translator.load(model)


def _lines(source: Input, encoding: str | None) -> Iterator[list[str]]:
    return line_batches(decode(source.chunks(), source.name, encoding), source.name, cut=True)


def _translate_lines(
    arriving: Iterator[list[str]], name: str, search: _Search
) -> "Iterator[list[Translation]]":
    number = 0
    for lines in arriving:
        for batch in _batches(lines):
            results = search([line[:MAX_SEGMENT] for line in batch])
            for line, result in zip(batch, results, strict=True):
                number += 1
                if len(line) > MAX_SEGMENT:
                    _warn(name, number, f"only the first {MAX_SEGMENT:,} characters are translated")
                elif result.truncated:
                    _warn(name, number, _CUT_SHORT)
            yield results


def _translate_document(document: Document, name: str, search: _Search, stream: TextIO) -> None:
    truncated: set[str] = set()

    def translate_all(texts: list[str]) -> list[str]:
        results: list[Translation] = []
        with Progress(_TITLE, len(texts)) as progress:
            for batch in _batches(texts):
                results += search(batch)
                progress.update(len(results))
        truncated.update(text for text, result in zip(texts, results, strict=True) if result.truncated)
        return [result.text for result in results]

    outcome = document.translate(translate_all)
    stream.write(outcome.text)
    for line in sorted({line for line, text in outcome.inputs if text in truncated}):
        _warn(name, line, _CUT_SHORT)
    for line, texts in outcome.untranslated:
        _warn(
            name, line, f"left untranslated, as its placeholders or tags did not survive: {excerpt(texts[0])}"
        )
    left = len(outcome.untranslated)
    say(f"{name}: {outcome.translated:,} translated, {left:,} left untranslated")


def _batches(lines: list[str]) -> Iterator[list[str]]:
    start = size = 0
    for stop, line in enumerate(lines, 1):
        size += len(line)
        if stop - start == _BATCH_LINES or size >= _BATCH_CHARACTERS or stop == len(lines):
            yield lines[start:stop]
            start, size = stop, 0


def _plain(result: "Translation", alternatives: bool) -> str:
    if not alternatives:
        return result.text + "\n"
    return "\t".join(hypothesis.text.replace("\t", " ") for hypothesis in result.alternatives) + "\n"


def _json(result: "Translation", alternatives: bool, words: bool) -> str:
    record = {"translation": result.text, "score": result.score, "truncated": result.truncated}
    if alternatives:
        record["alternatives"] = [
            {"translation": one.text, "score": one.score} for one in result.alternatives
        ]
    if words:
        record["words"] = list(map(dataclasses.asdict, result.words))
    return json_line(record)


def _warn(name: str, line: int, problem: str) -> None:
    say(f"warning: {name}, line {line}: {problem}")
