"""The commands that look into a model: `evaluate`, `score` and `attention`."""

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keras_transformer.cli.options import (
    ENGINE,
    QUANTIZATION,
    THREADS,
    AnyModel,
    Engine,
    Quantization,
    corpus_flag,
    flag,
    with_corpus_flags,
)
from keras_transformer.cli.startup import import_frameworks
from keras_transformer.cli.streams import check_output, json_line, open_output, utf8_stdout
from keras_transformer.data.selection import CorpusSelection
from keras_transformer.errors import UserError
from keras_transformer.evaluation.opening import open_model
from keras_transformer.inference.base import BaseTranslator
from keras_transformer.inference.options import check_attention_texts
from keras_transformer.progress import Progress, counted, say
from keras_transformer.translator import Translator

if TYPE_CHECKING:
    from keras_transformer.evaluation.scores import Comparison

NO_GO = 3  # the exit status of a no-go. No error uses it: those exit with 1, or 2 for a wrong argument.
_SCORED_AT_ONCE = 1024


@with_corpus_flags
def evaluate(
    model: AnyModel,
    selection: CorpusSelection,
    split: str = corpus_flag("--split NAME", "The split of a --dataset.", "test"),
    beam: int | None = flag("--beam N", "Beam size. By default, the model's."),
    length_penalty: float | None = flag("--length-penalty X", "Alpha. By default, the model's."),
    tokenize: str | None = flag("--tokenize NAME", "sacreBLEU's tokeniser. By default, the language's."),
    against: str | None = flag("--against OTHER", "Compare with a model folder, export or HOST:PORT/NAME."),
    max_drop: float | None = flag("--max-drop X", f"Exit with {NO_GO} if BLEU falls by more. Default: 0."),
    as_json: bool = flag("--json", "Print one JSON object.", False),
    engine: Engine = ENGINE,
    quantization: Quantization | None = QUANTIZATION,
    threads: int | None = THREADS,
) -> None:
    """Score a model's translations with sacreBLEU and chrF, and say go or no-go against another's."""
    if max_drop is not None and (against is None or not math.isfinite(max_drop)):
        raise UserError("--max-drop takes a number of BLEU points, and needs --against OTHER.")
    from keras_transformer.evaluation.scores import bleu_metric, compare, translate_all
    from keras_transformer.evaluation.scores import score as score_translations

    candidate = _open(model, selection, engine=engine, quantization=quantization, threads=threads)
    # The other model runs as it is, so that a model can be compared with its own int8 form.
    baseline = _open(against, selection) if against else None
    pairs, language = selection.all_pairs(candidate, split)
    sources, references = zip(*pairs, strict=True)
    bleu = bleu_metric(language, references, tokenize)
    search = {"beam_size": beam, "length_penalty": length_penalty}
    theirs = translate_all(baseline, sources, f"Translating with {against}", **search) if baseline else None
    ours = translate_all(candidate, sources, f"Translating with {model}", **search)
    scores = score_translations(ours, references, bleu)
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


def _open(name: str, selection: CorpusSelection, **engine: Any) -> BaseTranslator:
    if selection.dataset:  # TensorFlow reads those
        import_frameworks()
    return open_model(name, **engine, before_tensorflow=import_frameworks)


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
    as_json: bool = flag("--json", "Write JSON Lines with log_probability, length and truncated.", False),
    engine: Engine = ENGINE,
    quantization: Quantization | None = QUANTIZATION,
    threads: int | None = THREADS,
) -> None:
    """Print the log-probability of each pair's target given its source, one line for one pair."""
    scorer = _open(model, selection, engine=engine, quantization=quantization, threads=threads)
    pairs, _ = selection.all_pairs(scorer, split)
    with utf8_stdout() as stdout, Progress("Scoring", len(pairs)) as shown:
        for start in range(0, len(pairs), _SCORED_AT_ONCE):
            shown.update(start)
            found = scorer.score(*zip(*pairs[start : start + _SCORED_AT_ONCE], strict=True))
            for number, one in enumerate(found, start + 1):
                if one.truncated:
                    say(f"warning: pair {number} is too long, and only its beginning is scored")
                stdout.write(
                    json_line(dataclasses.asdict(one)) if as_json else f"{one.log_probability:.4f}\n"
                )


def attention(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model folder.")],
    text: Annotated[str, typer.Argument(metavar="TEXT", help="One sentence, in quotes.")],
    output: Path = flag("--output -o F", "An .html or a .png file.", default=...),
    target: str | None = flag("--target TEXT", "A translation to read, in place of the model's own."),
) -> None:
    """Draw every layer and head of the three attentions, for one sentence and its translation."""
    check_output(output)
    suffix = output.suffix.lower()
    if suffix not in (".html", ".htm", ".png"):
        raise UserError(f"The name {output} does not tell the format. End it in .html or .png.")
    check_attention_texts(text, target)

    say(f"Loading {model}")
    import_frameworks()
    from keras_transformer.visualization.attention_page import attention_page
    from keras_transformer.visualization.attention_sheet import attention_sheet

    found = Translator.load(model).attention(text, target)
    if found.truncated:
        say("warning: the translation was cut at its length limit")
    picture = attention_sheet(found) if suffix == ".png" else attention_page(found)
    with open_output(output) as stream:
        stream.buffer.write(picture)
    say(f"Wrote {output}")
