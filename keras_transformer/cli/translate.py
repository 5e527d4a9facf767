"""The `translate` command."""

import dataclasses
import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from keras_transformer.checks import as_path
from keras_transformer.cli import options, remote
from keras_transformer.cli.startup import import_frameworks
from keras_transformer.cli.streams import Input, check_output, json_line, open_output
from keras_transformer.data.selection import read_glossary
from keras_transformer.errors import UserError
from keras_transformer.formats.documents import check_output_kind, document_kind, read_document
from keras_transformer.formats.files import check_encoding
from keras_transformer.formats.report import excerpt
from keras_transformer.inference.documents import Search, translate_document, translate_lines
from keras_transformer.inference.options import SamplingOptions, SearchOptions
from keras_transformer.inference.results import Translation

_SAMPLING = "Sampling"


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
    # `Path.exists` would raise for a sentence that is too long to be a file's name.
    if file and " " in str(file) and not os.path.exists(as_path(file)):  # noqa: PTH110
        raise UserError(f"There is no file {excerpt(str(file))}. To translate a text, pipe it in with echo.")
    source = Input(file)
    output = None if str(output) == "-" else output
    check_output(output, source)
    if output and glossary and output.exists() and glossary.exists() and output.samefile(glossary):
        raise UserError(f"{output} is the glossary. Name another file with -o.")
    if (languages or columns) and not glossary:
        raise UserError("--languages and --columns describe a --glossary. A model has one direction.")
    sampling = _given(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    settings = _given(
        beam_size=beam, length_penalty=length_penalty, max_length=max_length, no_repeat_ngram=no_repeat_ngram
    )
    # Built only to be checked, so that a wrong value is refused before the model loads.
    SamplingOptions(**sampling)
    SearchOptions(**settings, n_best=n_best or 1)
    if sampling and not sample:
        raise UserError("--temperature, --top-k, --top-p and --seed need --sample.")
    if sample and (settings or n_best or glossary or target_prefix or align or not split):
        raise UserError("--sample takes only --temperature, --top-k, --top-p and --seed. Drop the others.")
    as_json |= align
    if not server and (model_version or timeout is not None or tls or cacert or cert or key):
        raise UserError("--model-version, --timeout, --tls, --cacert, --cert and --key need --server.")
    connection = remote.client_options(model_version, timeout, tls, cacert, cert, key)

    def load() -> Search:
        translator = _translator(model, server, **connection)
        if sample:
            return partial(translator.sample, **sampling)
        stored = getattr(translator, "languages", None)
        terms = glossary and read_glossary(glossary, encoding, stored, languages, columns)
        constraints = {"split": split, "glossary": terms, "target_prefix": target_prefix, "align": align}
        return partial(translator.search, n_best=n_best or 1, **settings, **constraints)

    # Loading is slow, so check a file first. For a stream, load first: its writer may be waiting for us.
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
            stream.write(translate_document(document, source.name, search))
    else:
        total = sum(map(len, source.lines(encoding))) if source.file else None
        search = search or load()
        ranked = n_best is not None
        show = partial(_json_result, ranked, align) if as_json else partial(_plain_result, ranked)
        on_screen = output is None and sys.stdout.isatty()  # then the results themselves show the progress
        with open_output(output) as stream:

            def write(results: list[Translation]) -> None:
                stream.writelines(map(show, results))
                stream.flush()

            translate_lines(source.lines(encoding), source.name, search, write, None if on_screen else total)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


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


def _plain_result(alternatives: bool, result: Translation) -> str:
    if not alternatives:
        return result.text + "\n"
    return "\t".join(hypothesis.text.replace("\t", " ") for hypothesis in result.alternatives) + "\n"


def _json_result(alternatives: bool, words: bool, result: Translation) -> str:
    record = {"translation": result.text, "score": result.score, "truncated": result.truncated}
    if alternatives:
        record["alternatives"] = [
            {"translation": one.text, "score": one.score} for one in result.alternatives
        ]
    if words:
        record["words"] = list(map(dataclasses.asdict, result.words))
    return json_line(record)
