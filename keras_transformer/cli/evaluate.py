"""The commands that look into a model: `evaluate`, `score` and `attention`."""

import dataclasses
import math
import os
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from keras_transformer.cli.options import (
    ENGINE,
    FROM,
    MEMORY,
    QUANTIZATION,
    THREADS,
    TO,
    AnyModel,
    EngineName,
    Quantization,
    asked_for,
    corpus_flag,
    flag,
    with_corpus_flags,
)
from keras_transformer.cli.startup import import_frameworks, open_model, server_of
from keras_transformer.cli.streams import check_output, json_line, open_output, utf8_stdout
from keras_transformer.data.selection import CorpusSelection, TestSet, all_pairs
from keras_transformer.errors import UserError
from keras_transformer.inference.options import check_attention_texts
from keras_transformer.inference.results import match_kind
from keras_transformer.languages.choosing import for_text
from keras_transformer.languages.directions import LanguageRequest, stored_directions
from keras_transformer.languages.tags import Languages, describe_direction
from keras_transformer.progress import Progress, counted, logger
from keras_transformer.translator import Translator

if TYPE_CHECKING:
    from keras_transformer.evaluation.scores import Comparison, CorpusScores

NO_GO = 3  # A no-go exits with this status. Errors exit with 1, or with 2 for a wrong argument.
_SCORED_AT_ONCE = 1024
_AGAINST_KEY_VARIABLE = "KERAS_TRANSFORMER_AGAINST_API_KEY"


@with_corpus_flags
def evaluate(
    model: AnyModel,
    selection: CorpusSelection,
    split: str = corpus_flag("--split NAME", "The split of a --dataset.", "test"),
    beam: int | None = flag("--beam N", "Beam size. By default, the model's."),
    length_penalty: float | None = flag("--length-penalty X", "Alpha. By default, the model's."),
    tokenize: str | None = flag("--tokenize NAME", "sacreBLEU's tokeniser. By default, the language's."),
    memory_files: list[Path] | None = MEMORY,
    against: str | None = flag("--against OTHER", "Compare with a model folder, export or HOST:PORT/NAME."),
    max_drop: float | None = flag("--max-drop X", f"Exit with {NO_GO} if BLEU falls by more. Default: 0."),
    as_json: bool = flag("--json", "Print one JSON object.", False),
    engine: EngineName = ENGINE,
    quantization: Quantization | None = QUANTIZATION,
    threads: int | None = THREADS,
) -> None:
    """Score a model's translations with sacreBLEU and chrF, and say go or no-go against another's."""
    if max_drop is not None and (against is None or not math.isfinite(max_drop)):
        raise UserError("--max-drop takes a number of BLEU points, and needs --against OTHER.")
    from keras_transformer.documents.corpora.model_text import scored_pairs
    from keras_transformer.evaluation.scores import (
        asking_for,
        bleu_metric,
        compare,
        same_direction,
        search_all,
        translate_all,
    )
    from keras_transformer.evaluation.scores import score as score_translations

    memory = None
    if memory_files:
        from keras_transformer.memory.files import MemoryFiles

        memory = MemoryFiles(memory_files, selection.encoding, selection.languages, selection.columns)
    candidate = _open(model, selection, engine=engine, quantization=quantization, threads=threads)
    # The other model runs as it is, so that a model can be compared with its own int8 form, or with
    # itself without the memory.
    baseline = _open_baseline(against, model, selection) if against else None
    own, others = candidate.directions, baseline.directions if baseline else []
    test_sets = [
        (all_pairs(corpora, scored_pairs), two) for corpora, two in selection.test_corpora(own, split)
    ]
    baseline_asked = [same_direction(languages, own, others, str(against)) for _, languages in test_sets]
    results = []
    for (scored, languages), asked in zip(test_sets, baseline_asked, strict=True):
        pairs = [(one.source, one.target) for one in scored]
        sources, references = zip(*pairs, strict=True)
        bleu = bleu_metric(languages[1] if languages else None, references, tokenize)
        direction = languages if len(own) > 1 else None
        search: dict[str, Any] = {"beam_size": beam, "length_penalty": length_penalty}
        search["split"] = not all(one.is_whole for one in scored)
        title = f"Translating{' ' + ' to '.join(direction) if direction else ''} with"
        theirs = baseline and translate_all(
            baseline, sources, f"{title} {against}", **search, **asking_for(asked)
        )
        others_only = memory and memory.without_own([one.original for one in scored], sources)
        found = search_all(
            candidate, sources, f"{title} {model}", memory=others_only, **search, **asking_for(direction)
        )
        ours, kinds = [one.text for one in found], Counter(map(match_kind, found))
        matches = {kind: kinds[kind] for kind in ("exact", "near")} if memory else None
        comparison = compare(pairs, ours, theirs, bleu, max_drop or 0.0) if theirs else None
        results.append(_Result(direction, score_translations(ours, references, bleu), comparison, matches))

    go = all(one.comparison.go for one in results if one.comparison)
    with utf8_stdout() as stdout:
        if as_json:
            stdout.write(json_line(_as_json(results, go if against else None)))
        else:
            print("\n\n".join(_as_text(one, str(against)) for one in results), file=stdout)
            if against and len(results) > 1:
                print(
                    f"\n{'GO in every direction' if go else 'NO-GO in at least one direction'}.", file=stdout
                )
    if not go:
        raise typer.Exit(NO_GO)


class _Result(NamedTuple):
    """The scores of one test set. It has a `direction` if the model had a choice."""

    direction: Languages | None
    scores: "CorpusScores"
    comparison: "Comparison | None"
    matches: dict[str, int] | None  # How many lines the memory had an exact and a near match for.


def _choice(test_set: TestSet, directions: Sequence[Languages]) -> Languages | None:
    return test_set.languages if len(directions) > 1 else None


def _as_text(result: _Result, against: str) -> str:
    direction, scores, comparison, matches = result
    first = f"{scores}  on {counted(scores.sentences, 'line')}{describe_direction(direction)}"
    if matches:
        first += "; matches in the memory: {exact:,} exact, {near:,} near".format(**matches)
    return "\n".join([first, scores.signature, *([_verdict(comparison, against)] if comparison else [])])


def _as_json(results: list[_Result], go: bool | None) -> dict[str, Any]:
    """The one result's fields, or else the means and a list of the results."""
    records: list[dict[str, Any]] = []
    for direction, scores, comparison, matches in results:
        more = {
            "languages": direction,
            "matches": matches,
            "comparison": comparison and dataclasses.asdict(comparison),
        }
        records.append(dataclasses.asdict(scores) | {name: value for name, value in more.items() if value})
    if len(records) == 1:
        return records[0]
    means = {name: statistics.fmean(one[name] for one in records) for name in ("bleu", "chrf")}
    verdict = {} if go is None else {"comparison": {"go": go}}
    return {**means, "sentences": sum(one["sentences"] for one in records), **verdict, "directions": records}


def _open(name: str, selection: CorpusSelection, **options: Any) -> Translator:
    if selection.dataset:  # TensorFlow reads the named data sets.
        import_frameworks()
    return open_model(name, **options)


def _open_baseline(against: str, model: str, selection: CorpusSelection) -> Translator:
    """The usual key belongs to the first server that the command names. A second server never gets it."""
    server = server_of(against)
    is_second_server = server_of(model) not in (None, server)
    if not server or not (is_second_server or _AGAINST_KEY_VARIABLE in os.environ):
        return _open(against, selection)
    import grpc

    baseline = _open(against, selection, key_variable=_AGAINST_KEY_VARIABLE)
    try:
        _ = baseline.directions  # This is the first call, and the client's advice would name the usual key.
    except UserError as error:
        cause = error.__cause__
        if isinstance(cause, grpc.RpcError) and cause.code() == grpc.StatusCode.UNAUTHENTICATED:
            raise UserError(
                f"The server at {server} needs one of its own API keys in {_AGAINST_KEY_VARIABLE}."
            ) from None
        raise
    return baseline


def _verdict(comparison: "Comparison", against: str) -> str:
    lines = [f"\n{against}: {comparison.baseline}"]
    for worse in comparison.regressions:
        lines += [
            f"\nPair {worse.line}, chrF {worse.chrf_change:+.1f}: {worse.source}",
            f"  reference: {worse.reference}\n  before:    {worse.baseline}\n  now:       {worse.candidate}",
        ]
    lines.append(
        f"\n{'GO' if comparison.go else 'NO-GO'}: BLEU changed by {comparison.bleu_change:+.2f} "
        f"(paired bootstrap p = {comparison.p_value:.3f}); the drop allowed is {comparison.max_drop:g}."
    )
    return "\n".join(lines)


@with_corpus_flags
def score(
    model: AnyModel,
    selection: CorpusSelection,
    split: str = corpus_flag("--split NAME", "The split of a --dataset.", "test"),
    target_language: str | None = TO,
    source_language: str | None = FROM,
    as_json: bool = flag("--json", "Write JSON Lines with log_probability, length and truncated.", False),
    engine: EngineName = ENGINE,
    quantization: Quantization | None = QUANTIZATION,
    threads: int | None = THREADS,
) -> None:
    """Print the log-probability of each pair's target given its source, one line for one pair."""
    scorer = _open(model, selection, engine=engine, quantization=quantization, threads=threads)
    asked, directions = asked_for(source_language, target_language), scorer.directions
    if any(asked) and len(directions) > 1:  # The corpus is then read as for a model of that direction.
        directions = [scorer.engine.directions.choose(asked).languages or directions[0]]
        asked = LanguageRequest(*directions[0])
    test_sets = selection.test_sets(directions, split)
    rows = [(*pair, *(_choice(one, directions) or asked)) for one in test_sets for pair in one.pairs]
    with utf8_stdout() as stdout, Progress("Scoring", len(rows)) as shown:
        for start in range(0, len(rows), _SCORED_AT_ONCE):
            shown.update(start)
            texts, targets, froms, tos = zip(*rows[start : start + _SCORED_AT_ONCE], strict=True)
            found = scorer.score(texts, targets, source_language=froms, target_language=tos)
            for number, (one, *languages) in enumerate(zip(found, froms, tos, strict=True), start + 1):
                if one.truncated:
                    logger.warning(f"pair {number} is too long, and only its beginning is scored")
                record = dataclasses.asdict(one) | ({"languages": languages} if len(test_sets) > 1 else {})
                stdout.write(json_line(record) if as_json else f"{one.log_probability:.4f}\n")


def attention(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model folder.")],
    text: Annotated[str, typer.Argument(metavar="TEXT", help="One sentence, in quotes.")],
    output: Path = flag("--output -o F", "An .html or a .png file.", default=...),
    target: str | None = flag("--target TEXT", "A translation to read, in place of the model's own."),
    target_language: str | None = TO,
    source_language: str | None = FROM,
) -> None:
    """Draw every layer and head of the three attentions, for one sentence and its translation."""
    check_output(output)
    suffix = output.suffix.lower()
    if suffix not in (".html", ".htm", ".png"):
        raise UserError(f"The name {output} does not tell the format. End it in .html or .png.")
    check_attention_texts(text, target)
    asked = asked_for(source_language, target_language)
    if offered := stored_directions(model):
        for_text(offered, text, asked)  # This refuses a wrong direction before the model loads.

    logger.info(f"Loading {model}")
    translator = open_model(str(model), "tensorflow")
    from keras_transformer.visualization.attention import attention_page, attention_sheet

    found = translator.attention(
        text, target, target_language=target_language, source_language=source_language
    )
    if found.truncated:
        logger.warning("the translation was cut at its length limit")
    picture = attention_sheet(found) if suffix == ".png" else attention_page(found)
    with open_output(output) as stream:
        stream.buffer.write(picture)
    logger.info(f"Wrote {output}")
