"""`keras-transformer evaluate`."""

import dataclasses
import math
from typing import TYPE_CHECKING, Annotated

import typer

from keras_transformer.cli import options
from keras_transformer.cli.corpora import CorpusFlags
from keras_transformer.cli.output import json_line, utf8_stdout
from keras_transformer.cli.startup import import_frameworks
from keras_transformer.errors import UserError
from keras_transformer.progress import counted

if TYPE_CHECKING:
    from keras_transformer.evaluation.comparison import Comparison

NO_GO = 3  # 1 is an error, and 2 a mistake in the arguments


def evaluate(
    model: options.AnyModel,
    source: options.Source = None,
    target: options.Target = None,
    corpora: options.Corpora = None,
    dataset: options.Dataset = None,
    languages: options.Languages = None,
    encoding: options.Encoding = None,
    columns: options.Columns = None,
    split: options.Split = "test",
    beam: Annotated[int | None, typer.Option(metavar="N", help="Beam size. By default, the model's.")] = None,
    length_penalty: Annotated[float | None, typer.Option(help="Alpha. By default, the model's.")] = None,
    tokenize: Annotated[
        str | None, typer.Option(metavar="NAME", help="sacreBLEU's tokeniser. By default, the language's.")
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="OTHER", help="Compare with a model folder, export or HOST:PORT/NAME."),
    ] = None,
    max_drop: Annotated[
        float | None, typer.Option(metavar="X", help=f"Exit with {NO_GO} if BLEU falls by more. Default: 0.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Score a model's translations with sacreBLEU and chrF, and say go or no-go against another's."""
    if max_drop is not None and (against is None or not math.isfinite(max_drop)):
        raise UserError("--max-drop takes a number of BLEU points, and needs --against OTHER.")
    flags = CorpusFlags(source, target, corpora, dataset, languages, encoding, columns)
    import_frameworks()
    from keras_transformer.evaluation.comparison import compare
    from keras_transformer.evaluation.opening import open_model
    from keras_transformer.evaluation.scores import bleu_metric, score, translate_all

    candidate, baseline = open_model(model), open_model(against) if against else None
    pairs, language = flags.all_pairs(candidate, split)
    sources, references = zip(*pairs, strict=True)
    bleu = bleu_metric(language, references, tokenize)
    search = {"beam_size": beam, "length_penalty": length_penalty}
    theirs = translate_all(baseline, sources, f"Translating with {against}", **search) if baseline else None
    ours = translate_all(candidate, sources, f"Translating with {model}", **search)
    scores = score(ours, references, bleu)
    comparison = None if theirs is None else compare(pairs, ours, theirs, bleu, max_drop or 0.0)

    with utf8_stdout() as stdout:
        if as_json:
            more = {"comparison": dataclasses.asdict(comparison)} if comparison else {}
            stdout.write(json_line({**dataclasses.asdict(scores), **more}))
        else:
            print(f"{scores}  on {counted(scores.sentences, 'line')}", file=stdout)
            print(scores.signature, file=stdout)
            if comparison:
                print(_verdict(comparison, str(against)), file=stdout)
    if comparison and not comparison.go:
        raise typer.Exit(NO_GO)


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
