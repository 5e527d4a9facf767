"""The `translate` command."""

import dataclasses
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

import typer

from keras_transformer.artifacts import MANIFEST, highest_version
from keras_transformer.checks import as_path
from keras_transformer.cli.options import (
    CORPUS_FLAGS,
    ENGINE,
    FROM,
    MEMORY,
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
from keras_transformer.data.glossaries import GlossaryFile
from keras_transformer.documents.file import (
    KINDS,
    DocumentFile,
    check_output_kind,
    check_supported,
    document_kind,
)
from keras_transformer.documents.folders import Folder, SomeFailed
from keras_transformer.documents.job import Job, summary
from keras_transformer.documents.lines import TITLE
from keras_transformer.documents.outputs import Outputs, Task
from keras_transformer.documents.report import Report
from keras_transformer.documents.updates.record import file_digest, recording
from keras_transformer.documents.updates.resuming import resuming
from keras_transformer.documents.updates.reusing import Earlier
from keras_transformer.errors import UserError, excerpt
from keras_transformer.files.reading import Input, check_encoding, decode, is_stream
from keras_transformer.inference import translating
from keras_transformer.inference.options import SamplingOptions, SearchOptions
from keras_transformer.inference.requests import Engine
from keras_transformer.inference.results import Translation, warning_codes
from keras_transformer.languages.directions import stored_directions
from keras_transformer.memory.files import MemoryFiles
from keras_transformer.progress import Progress, counted, logger

_sampling_flag = partial(flag, rich_help_panel="Sampling")
_server_flag = partial(flag, rich_help_panel="On a server")
_update_flag = partial(flag, rich_help_panel="Second runs and review")
_NEEDS_ATTENTION = 3  # the status under --strict, which no error has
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
    output: Path | None = flag("--output -o F", "Write to this file or folder, or bring it up to date."),
    overwrite: bool = _update_flag("--overwrite", "Translate afresh, whatever the output holds.", False),
    exclude: list[str] | None = _update_flag("--exclude GLOB", "Copy these files of a folder. Repeatable."),
    strict: bool = _update_flag(
        "--strict", "Exit with 3 if anything is untranslated, has a warning or needs review.", False
    ),
    report: Path | None = _update_flag("--report F", "List each text in JSON Lines, the doubtful first."),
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
    memory: list[Path] | None = MEMORY,
    languages: tuple[str, str] | None = flag(
        "--languages SRC TGT", "Those of the glossary and the memory. It also stands for --from and --to."
    ),
    columns: tuple[str, str] | None = flag("--columns SRC TGT", "The columns of the glossary or the memory."),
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
    source = _source(file, output, exclude or [])
    _check_written_files(file, output, report, [*filter(None, [glossary]), *(memory or [])], overwrite)
    if overwrite and isinstance(source, Input) and output and source.is_same_as(output):
        logger.warning(
            f"{output} is filled in place, so its translations are the source's own, and they stay."
        )
    if columns and not (glossary or memory):
        raise UserError("--columns describes a --glossary or a --memory. Give one, or drop it.")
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
        repr((server, model, model_version, quantization, server or _manifest_digest(model))),
        directions,
        lambda rows: translating.translate(loaded(), rows),
        options,
        asked,
        languages,
        encoding,
        terms,
        MemoryFiles(memory, encoding, languages, columns) if memory else None,
        target_prefix or "",
        Report(whole=report is not None, strict=strict),
    )
    if isinstance(source, Folder):
        kind: str | None = "a folder"
    else:
        if not source.file:
            loaded()  # A stream's writer may be waiting for our first answer, so be ready for it.
        kind = document_kind(source.name, source.suffix, source.head())
        if output:
            check_output_kind(kind, output, output.suffix)
    if kind and (as_json or n_best or target_prefix):
        raise UserError(
            f"{file or 'The input'} is {kind}, "
            "but --json, --align, --n-best and --target-prefix need plain text."
        )

    try:
        if isinstance(source, Folder):
            source.translate(job, overwrite)
        elif kind:
            _translate_document(job, source, kind, output, overwrite)
        else:
            ranked = n_best is not None
            shown = partial(_as_json, words=align) if as_json else _as_text
            _translate_lines(job, source, output, loaded, partial(shown, alternatives=ranked))
    except SomeFailed:  # The other files are done, so they are reported.
        _write_report(job.report, report)
        raise
    _write_report(job.report, report)
    if strict and job.report.findings:
        logger.error(f"{counted(job.report.findings, 'text')} to review, as said above.")
        raise typer.Exit(_NEEDS_ATTENTION)


def _translate_document(job: Job, source: Input, kind: str, output: Path | None, overwrite: bool) -> None:
    if kind == "DOCX" and output is None and sys.stdout.isatty():
        raise UserError(f"{source.name} is DOCX, which a terminal cannot show. Name a file with -o.")
    with Progress(TITLE) as progress:

        def show(done: int, total: int) -> None:
            progress.update(done, total=total)

        if output and not is_stream(output):
            with recording(output.resolve(), False, job.settings if overwrite else None) as record:
                outputs = Outputs(job, record)
                outputs.translate(Task(".", source.file.path if source.file else None, output), show, source)
            if outputs.counts["up to date"]:
                logger.info(f"{output} is up to date")
            return
        file = DocumentFile.read(kind, source.chunks(), source.name, job.encoding)
        translated = job.open(file, Earlier()).translate(show)
    texts = [text for text, _ in translated.texts]
    job.report.add(file.name, texts, kind)
    logger.info(f"{file.name}: {summary(texts, translated.copied)}")
    with open_output(output) as stream:
        stream.buffer.write(translated.data)


def _translate_lines(
    job: Job,
    source: Input,
    output: Path | None,
    load: Callable[[], object],
    shown: Callable[[Translation], str],
) -> None:
    # On a screen, the results themselves show the progress.
    batches = job.lines(source, show_progress=output is not None or not sys.stdout.isatty())
    load()
    with ExitStack() as stack:
        translate = job.translate
        if output and not is_stream(output):
            translate = stack.enter_context(resuming(output.resolve(), job.settings, translate))
        stream = stack.enter_context(open_output(output, alone=True))
        for results in batches(translate):
            stream.writelines(map(shown, results))
            stream.flush()


def _write_report(report: Report, path: Path | None) -> None:
    if path:
        with open_output(path) as stream:
            stream.writelines(map(json_line, report.records()))


def _source(file: Path | None, output: Path | None, excluded: list[str]) -> Input | Folder:
    """What is to be translated, once it is clear that it may be written to `output`."""
    if file and str(file) != "-" and os.path.isdir(as_path(file)):  # noqa: PTH112
        if output is None:
            raise UserError(f"{file} is a folder. Name a folder for its translation with -o.")
        return Folder(as_path(file), output, excluded)
    if excluded:
        raise UserError(f"--exclude chooses among a folder's files, but {file or 'the input'} is no folder.")
    source = Input(file)
    check_supported(source.name, source.suffix)
    # A catalogue holds its source as well, so it can be filled in place.
    check_output(output, None if output and file and _is_catalogue(file) else source)
    return source


def _check_written_files(
    file: Path | None, output: Path | None, report: Path | None, read: list[Path], overwrite: bool
) -> None:
    """Refuse to write over a file that the command reads, or to write one file twice."""
    for path in read:
        # A catalogue may be its own memory, since an update keeps its translations.
        if output and _is_same(output, path) and (overwrite or not _is_catalogue(output)):
            raise UserError(f"{output} is the glossary or the memory. Name another file with -o.")
    if report:
        check_output(report, flag="--report")
        if any(other and _is_same(report, other) for other in (file, output, *read)):
            raise UserError(f"{report} is read or written already. Give --report another name.")


def _is_catalogue(path: Path) -> bool:
    return KINDS.get(path.suffix.lower()) in ("PO", "XLIFF")


def _is_same(first: Path, second: Path) -> bool:
    return (
        first.samefile(second) if first.exists() and second.exists() else first.resolve() == second.resolve()
    )


def _manifest_digest(model: str) -> str | None:
    """This changes with the weights, whose file a model folder's manifest names by its content."""
    version = highest_version(Path(model))
    return version.name + (file_digest(version / MANIFEST) or "")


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
