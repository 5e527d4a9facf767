"""The `translate` command."""

import dataclasses
import os
import sys
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

import typer

from keras_transformer.artifacts import highest_version
from keras_transformer.checks import as_path
from keras_transformer.cli.options import (
    CORPUS_FLAGS,
    ENGINE,
    FROM,
    QUANTIZATION,
    THREADS,
    TO,
    EngineName,
    Quantization,
    asked_for,
    flag,
)
from keras_transformer.cli.startup import open_model, open_served
from keras_transformer.cli.streams import check_output, json_line, open_output
from keras_transformer.documents.file import DocumentFile, check_output_kind, check_supported, document_kind
from keras_transformer.documents.folders import Folder
from keras_transformer.documents.job import GlossaryFile, Job
from keras_transformer.errors import UserError, excerpt
from keras_transformer.files.reading import Input, check_encoding, decode
from keras_transformer.inference import translating
from keras_transformer.inference.options import SamplingOptions, SearchOptions
from keras_transformer.inference.requests import Engine
from keras_transformer.inference.results import Translation, warning_codes
from keras_transformer.languages.directions import stored_directions

_sampling_flag = partial(flag, rich_help_panel="Sampling")
_server_flag = partial(flag, rich_help_panel="On a server")
_MAX_PEM_BYTES = 4 * 2**20


def translate(
    model: Annotated[
        str, typer.Argument(help="A model folder or an export; with --server, a served model's name.")
    ],
    file: Annotated[
        Path | None,
        typer.Argument(
            help="Text, HTML, Markdown, JSON, XLIFF, DOCX, SRT, WebVTT, PO, or a folder of them. "
            "By default, standard input."
        ),
    ] = None,
    output: Path | None = flag("--output -o F", "Write to this file or folder, not to standard output."),
    target_language: str | None = TO,
    source_language: str | None = FROM,
    beam: int | None = flag("--beam N", "Beam size. By default, the model's.", min=1),
    n_best: int | None = flag(
        "--n-best N",
        "Give up to this many translations of each line, tab-separated, and no more than --beam.",
        min=1,
    ),
    length_penalty: float | None = flag("--length-penalty X", "Alpha. By default, the model's.", min=0),
    max_length: int | None = flag(
        "--max-length N", "Longest translation, in pieces. By default, the input's + 50.", min=1
    ),
    no_repeat_ngram: int | None = flag(
        "--no-repeat-ngram N", "Never repeat a run of N pieces in a sentence."
    ),
    split: bool = flag("--split/--no-split", "Translate a line sentence by sentence.", True),
    protect: bool | None = flag(
        "--protect/--no-protect",
        "Copy addresses, placeholders and unknown characters. By default, the model's; on in documents.",
    ),
    glossary: Path | None = flag("--glossary F", "Two columns: source terms, and their translations."),
    languages: tuple[str, str] | None = flag(
        "--languages SRC TGT", "The glossary's direction. It also stands for --from and --to."
    ),
    columns: tuple[str, str] | None = flag("--columns SRC TGT", "The glossary's columns."),
    target_prefix: str | None = flag("--target-prefix TEXT", "How every translation begins."),
    align: bool = flag("--align", "Add each word's confidence and source to --json.", False),
    sample: bool = _sampling_flag("--sample", "Draw a random translation.", False),
    temperature: float | None = _sampling_flag("--temperature X", "Default: 1."),
    top_k: int | None = _sampling_flag("--top-k N", "Draw from this many best pieces."),
    top_p: float | None = _sampling_flag("--top-p X", "Draw from the best pieces with this share."),
    seed: int | None = _sampling_flag("--seed N", "Default: 0."),
    as_json: bool = flag("--json", "Write JSON Lines with translation, score and warnings.", False),
    encoding: str | None = CORPUS_FLAGS["encoding"],
    engine: EngineName = ENGINE,
    quantization: Quantization | None = QUANTIZATION,
    threads: int | None = THREADS,
    server: str | None = _server_flag("--server HOST:PORT", "Translate on a running server, over gRPC."),
    model_version: str | None = _server_flag(
        "--model-version V", "A number or label. By default, the highest."
    ),
    timeout: float | None = _server_flag("--timeout S", "Seconds for each request. Default: 120."),
    api_key: str | None = _server_flag(
        "--api-key KEY", "By default, KERAS_TRANSFORMER_API_KEY, which other users cannot see in `ps`."
    ),
    tls: bool = _server_flag("--tls", "Use TLS, trusting the public authorities.", False),
    cacert: Path | None = _server_flag("--cacert F", "Use TLS, trusting this PEM certificate."),
    cert: Path | None = _server_flag("--cert F", "Use TLS, showing this PEM certificate."),
    key: Path | None = _server_flag("--key F", "The private key of --cert."),
) -> None:
    """Translate text line for line, a document in its own format, or a folder of them."""
    if encoding:
        check_encoding(encoding)
    # `Path.exists` would raise for a sentence that is too long to be a file's name.
    if file and " " in str(file) and not os.path.exists(as_path(file)):  # noqa: PTH110
        raise UserError(f"There is no file {excerpt(str(file))}. To translate a text, pipe it in with echo.")
    output = None if str(output) == "-" else output
    source = _source(file, output)
    if output and glossary and output.exists() and glossary.exists() and output.samefile(glossary):
        raise UserError(f"{output} is the glossary. Name another file with -o.")
    if columns and not glossary:
        raise UserError("--columns describes a --glossary. Give one, or drop it.")
    sampling = _given(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    settings = _given(
        beam_size=beam, length_penalty=length_penalty, max_length=max_length, no_repeat_ngram=no_repeat_ngram
    )
    as_json |= align
    options = SearchOptions(**settings, n_best=n_best or 1, split=split, align=align, protect=protect)
    if sample:
        options = dataclasses.replace(options, sampling=SamplingOptions(**sampling))
    if sampling and not sample:
        raise UserError("--temperature, --top-k, --top-p and --seed need --sample.")
    if sample and (
        settings or n_best or glossary or target_prefix or align or not split or protect is not None
    ):
        raise UserError("--sample takes only --temperature, --top-k, --top-p and --seed. Drop the others.")
    if not server and (model_version or timeout is not None or api_key or tls or cacert or cert or key):
        raise UserError(
            "--model-version, --timeout, --api-key, --tls, --cacert, --cert and --key need --server."
        )
    if server and (engine != "auto" or quantization or threads):
        raise UserError("A server chooses its own engine. Drop --engine, --quantization and --threads.")
    connection = client_options(model_version, timeout, tls, cacert, cert, key)

    asked = asked_for(source_language, target_language)
    terms = GlossaryFile(glossary, encoding, languages, columns) if glossary else None

    @cache
    def loaded() -> Engine:
        if server:
            return open_served(server, model, api_key, **connection).engine
        return _local_engine(model, engine, quantization, threads)

    # Loading is slow, so a file is first checked against the directions in the model's manifest.
    directions = (not server and stored_directions(highest_version(Path(model)))) or loaded().directions
    job = Job(
        directions,
        lambda rows: translating.translate(loaded(), rows),
        options,
        asked,
        languages,
        terms,
        target_prefix or "",
    )

    def check_flags(kind: str) -> None:
        if as_json or n_best or target_prefix:
            raise UserError(
                f"{file or 'The input'} is {kind}, "
                "but --json, --align, --n-best and --target-prefix need plain text."
            )

    if isinstance(source, Folder):
        check_flags("a folder")
        loaded()
        source.translate(job, encoding)
        return
    if not source.file:
        loaded()  # A stream's writer may be waiting for our first answer, so be ready for it.
    kind = document_kind(source.name, source.suffix, source.head())
    if output:
        check_output_kind(kind, output, output.suffix)
    on_screen = output is None and sys.stdout.isatty()
    if kind:
        check_flags(kind)
        if kind == "DOCX" and on_screen:
            raise UserError(f"{source.name} is DOCX, which a terminal cannot show. Name a file with -o.")
        translated = job.document(DocumentFile.read(kind, source.chunks(), source.name, encoding))
        loaded()
        with open_output(output) as stream:
            stream.buffer.write(translated())
    else:
        # On a screen, the results themselves show the progress.
        batches = job.lines(source, encoding, show_progress=not on_screen)
        ranked = n_best is not None
        loaded()
        with open_output(output) as stream:
            for results in batches:
                stream.writelines(
                    _as_json(one, ranked, align) if as_json else _as_text(one, ranked) for one in results
                )
                stream.flush()


def _source(file: Path | None, output: Path | None) -> Input | Folder:
    """What is to be translated, once it is clear that it may be written to `output`."""
    if file and str(file) != "-" and os.path.isdir(as_path(file)):  # noqa: PTH112
        if output is None:
            raise UserError(f"{file} is a folder. Name a folder for its translation with -o.")
        return Folder(as_path(file), output)
    source = Input(file)
    check_supported(source.name, source.suffix)
    check_output(output, source)
    return source


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _local_engine(folder: str, engine: str, quantization: str | None, threads: int | None) -> Engine:
    if not Path(folder).is_dir():
        raise UserError(
            f"{folder} is not a model folder. Name a folder that `train` or `import` wrote, "
            "or a served model with --server HOST:PORT."
        )
    return open_model(folder, engine, quantization, threads).engine


def _as_text(result: Translation, alternatives: bool) -> str:
    if not alternatives:
        return result.text + "\n"
    return "\t".join(hypothesis.text.replace("\t", " ") for hypothesis in result.alternatives) + "\n"


def _as_json(result: Translation, alternatives: bool, words: bool) -> str:
    record = {"translation": result.text, "score": result.score, "truncated": result.truncated}
    record["warnings"] = list(warning_codes([result]))
    if alternatives:
        record["alternatives"] = [
            {"translation": one.text, "score": one.score} for one in result.alternatives
        ]
    if words:
        record["words"] = list(map(dataclasses.asdict, result.words))
    return json_line(record)


def client_options(
    version: str | None,
    timeout: float | None,
    tls: bool,
    cacert: Path | None,
    cert: Path | None,
    key: Path | None,
) -> dict[str, Any]:
    """`Client`'s keyword arguments."""
    given: dict[str, Any] = {} if timeout is None else {"timeout": timeout}
    if version:
        given |= {"version": int(version)} if version.isdecimal() else {"label": version}
    if bool(cert) != bool(key):
        raise UserError("--cert and --key go together. Give both, even if they name one file.")
    if tls or cacert or cert:
        import grpc

        given["credentials"] = grpc.ssl_channel_credentials(
            _pem(cacert, "CERTIFICATE"), _pem(key, "PRIVATE KEY"), _pem(cert, "CERTIFICATE")
        )
    return given


def _pem(path: Path | None, kind: str) -> bytes | None:
    """A PEM file, checked to hold that `kind` of thing. With the wrong file, gRPC just fails to connect."""
    if path is None:
        return None
    try:
        with path.open("rb") as file:
            text = "".join(decode([file.read(_MAX_PEM_BYTES)], path))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UserError:  # The file is binary, as DER and PKCS #12 are.
        text = ""
    if f"{kind}-----" not in text:
        raise UserError(f"{path} holds no {kind.lower()} in PEM form (-----BEGIN {kind}-----).")
    if kind == "PRIVATE KEY" and "ENCRYPTED" in text:
        raise UserError(f"{path} needs a passphrase. Remove it with `openssl pkey -in {path} -out NEW`.")
    return text.encode()
