"""The commands `corpus`, `train`, `distill` and `demo`."""

import itertools
import shlex
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keras_transformer.artifacts import read_manifest
from keras_transformer.cli.options import Quantization, corpus_flag, flag, with_corpus_flags
from keras_transformer.cli.startup import import_frameworks
from keras_transformer.cli.streams import json_line, utf8_stdout
from keras_transformer.data.generated import write_generated
from keras_transformer.data.readers.report import Report
from keras_transformer.data.selection import CorpusSelection
from keras_transformer.errors import UserError
from keras_transformer.files.folders import names_several
from keras_transformer.languages.directions import Directions, stored_directions
from keras_transformer.languages.tags import describe_direction
from keras_transformer.progress import counted, logger
from keras_transformer.runtime import require_decoding

if TYPE_CHECKING:
    from keras_transformer.training.synthetic_pairs import Teacher

_DEMO_SENTENCES = 4
_MAX_COMPARED = 1000  # This limits each direction's pairs, since a large teacher takes minutes over more.
_valid_flag = partial(flag, rich_help_panel="Validation (by default, a slice of the corpus is held out)")


@with_corpus_flags
def corpus(
    selection: CorpusSelection,
    split: str = corpus_flag("--split NAME", "The split of a --dataset.", "train"),
    raw: bool = flag("--raw", "Print the pairs as the files have them, with their markup.", False),
) -> None:
    """Print a corpus's pairs as a model gets them, as JSON Lines. What was skipped goes to stderr."""
    from keras_transformer.documents.corpora.model_text import training_pairs

    if selection.dataset:
        import_frameworks()
    with utf8_stdout() as stdout:
        has_folder = any(map(names_several, selection.files or ()))
        opened = selection.open(split, several="all" if has_folder else "refuse")
        are_mixed = has_folder and len({one.languages for one in opened}) > 1
        for parallel in opened:
            languages = {"languages": parallel.languages} if are_mixed else {}
            report = Report()
            count = blank = first_blank = 0
            for pair in parallel.read(report) if raw else training_pairs(parallel, report):
                stdout.write(json_line({"source": pair.source, "target": pair.target} | languages))
                count += 1
                if not (pair.source and pair.target):
                    blank, first_blank = blank + 1, first_blank or pair.line
            stdout.flush()
            if blank:
                report.note(
                    f"Blank on a side, so dropped in training: {blank:,}, first on line {first_blank}."
                )
            logger.info(f"{parallel.name}: {counted(count, 'pair')}{describe_direction(parallel.languages)}")
            for line in report.lines():
                logger.info(f"  {line}")


def _train(
    teacher: Annotated[Path | None, typer.Argument(metavar="TEACHER", help="A model folder.")],
    selection: CorpusSelection,
    monolingual: list[Path] | None = corpus_flag(
        "--monolingual F", "More text in the source language, for the teacher to translate. Repeatable."
    ),
    quantization: Quantization = flag("--quantization", "What the teacher translates in.", "int8"),
    out: Path = flag("--out MODEL", "The model folder to write, or to resume.", default=...),
    weight: list[float] | None = corpus_flag("--weight W", "Each corpus's share of a batch, in order."),
    exclude: list[Path] | None = corpus_flag("--exclude F", "Never train on this file's pairs or lines."),
    both_ways: bool = corpus_flag("--both-ways", "Also learn each corpus's reverse direction.", False),
    back_translate: list[Path] | None = corpus_flag(
        "--back-translate F", "Text in the target language, to make pairs of. Repeatable."
    ),
    reverse: Path | None = corpus_flag("--reverse MODEL", "Translates that text into the source language."),
    valid_source: Path | None = _valid_flag("--valid-source F"),
    valid_target: Path | None = _valid_flag("--valid-target F"),
    valid_corpus: list[Path] | None = _valid_flag("--valid-corpus F", "Repeatable."),
    preset: str | None = flag(
        "--preset NAME", "tiny, small, base, big or student. By default, one that suits."
    ),
    parent: Path | None = flag("--from MODEL", "Fine-tune this model folder."),
    steps: int | None = flag("--steps N", "How many updates to make."),
    minutes: float | None = flag("--minutes M", "Fit the run to this time."),
    save_every: int | None = flag("--save-every N", "Steps between checkpoints."),
    seed: int | None = flag("--seed N", "Of weights, batches and dropout."),
    recipe: Path | None = flag("--recipe F.toml", "Settings, from a file."),
    assignments: list[str] | None = flag("--set KEY=VALUE", "One setting. Repeatable."),
) -> None:
    """Both `train` and `distill`. Only `distill` has a teacher, and the two flags that are about it."""
    started = time.monotonic()
    if (valid_source is None) != (valid_target is None):
        raise UserError("--valid-source and --valid-target go together. For one file, use --valid-corpus.")
    if selection.dataset or parent:
        import_frameworks()
    for folder in filter(None, (parent, teacher, reverse)):
        read_manifest(folder)  # This raises if the path is no model folder, and says why.
    guide = parent or teacher
    directions = (guide and stored_directions(guide)) or Directions()
    opened = selection.open_for_training(directions)
    validation = selection.open_validation(opened, valid_source, valid_target, valid_corpus, directions)

    import_frameworks()
    from keras_transformer.training.inputs import Inputs
    from keras_transformer.training.recipe import gather, parse_assignment
    from keras_transformer.training.run import run_training
    from keras_transformer.training.synthetic_pairs import Teacher

    flags = {"preset": preset, "steps": steps, "minutes": minutes, "save_every": save_every, "seed": seed}
    flags["both_ways"] = both_ways or None
    flags = {name: value for name, value in flags.items() if value is not None}
    given = gather(recipe, dict(map(parse_assignment, assignments or ())), flags)
    validation, hold_out_of = (validation, []) if validation else selection.default_validation(opened)
    inputs = Inputs(
        opened,
        weight or None,
        validation,
        hold_out_of,
        exclude or (),
        selection.encoding,
        parent,
        teacher=Teacher(teacher, quantization) if teacher else None,
        monolingual=monolingual or (),
        reverse=Teacher(reverse, quantization) if reverse else None,
        back_translate=back_translate or (),
    )

    def compare() -> None:
        if inputs.teacher:
            with utf8_stdout() as stdout:
                print(_comparison(inputs.teacher, out), file=stdout)

    if stopped_by := run_training(inputs, given, out, started, compare):
        raise typer.Exit(128 + stopped_by)  # A shell reports death by that signal with this status.


train = with_corpus_flags(_train, teacher=None, monolingual=None, quantization="int8")
distill = with_corpus_flags(_train)


def _comparison(teacher: "Teacher", out: Path) -> str:
    """The quality, speed and size of the teacher and of the student in `out`: a table for each direction."""
    from keras_transformer.training.plan import Plan, RunFolder
    from keras_transformer.training.preparation import PreparedData
    from keras_transformer.training.synthetic_pairs import Teacher

    plan, data = Plan.read(RunFolder(out)), PreparedData(RunFolder(out).data)
    tables = []
    for languages in dict.fromkeys(data.languages.values()) or [plan.directions.languages]:
        if not (pairs := data.all_validation(languages)[: min(_MAX_COMPARED, plan.recipe.valid_size)]):
            continue
        lines = [
            f"On {counted(len(pairs), 'validation pair')}{describe_direction(languages)}, "
            f"in {teacher.quantization}:",
            "         Beam    BLEU  Sentences a second  Megabytes in float32",
        ]
        for name, model in ("Teacher", teacher), ("Student", Teacher(out, teacher.quantization)):
            beam_size, bleu, speed, megabytes = model.measure(pairs, languages)
            lines.append(f"{name}  {beam_size:4}  {bleu:6.2f}  {speed:18,.1f}  {megabytes:20,.1f}")
        tables.append("\n".join(lines))
    return "\n\n".join(tables) or "There are no validation pairs to compare the teacher and the student on."


@with_corpus_flags
def demo(
    selection: CorpusSelection,
    minutes: float = flag("--minutes M", "How long to train.", 3),
    out: Path | None = flag("--out FOLDER", "Where to write. By default, a new folder in demo/."),
) -> None:
    """Train, score, export, serve and translate over gRPC. With no corpus it needs no network."""
    import_frameworks()
    require_decoding()
    from keras_transformer.client import Client
    from keras_transformer.data.datasets import local_multi30k
    from keras_transformer.evaluation.scores import bleu_metric, score, translate_all
    from keras_transformer.server.app import Server
    from keras_transformer.training import recipe
    from keras_transformer.training.inputs import Inputs
    from keras_transformer.training.plan import RunFolder
    from keras_transformer.training.preparation import PreparedData
    from keras_transformer.training.run import run_training
    from keras_transformer.translator import Translator

    given = recipe.gather(None, {"minutes": minutes, "valid_size": 300})
    out = out or next(path for n in itertools.count(1) if not (path := Path("demo", str(n))).exists())
    model_folder, base_path = out / "model", out / "export"
    if not selection.given:
        if copy := local_multi30k():
            logger.info(f"Using Multi30k, English to German, from {copy}.")
            selection = replace(selection, dataset="multi30k/en-de")
        else:
            logger.info(
                "No local Multi30k: using a generated corpus of numbers and dates, English to German."
            )
            generated = write_generated(out / "generated.jsonl", 20_000)
            selection = replace(selection, files=[generated], languages=("en", "de"))
            given["vocab_size"] = 500
    opened = selection.open()

    logger.info("\n1. Train")
    validation, hold_out_of = selection.default_validation(opened)
    inputs = Inputs(opened, None, validation, hold_out_of)
    if stopped_by := run_training(inputs, given, model_folder, time.monotonic()):
        logger.info(f"Add --out {shlex.quote(str(out))} to resume this demo.")
        raise typer.Exit(128 + stopped_by)

    with utf8_stdout() as stdout:
        logger.info("\n2. Score")
        translator = Translator.load(model_folder)
        test = selection.other_split(opened, "test") if len(translator.directions) < 2 else None
        if test is not None:
            name, pairs = f"test pairs of {selection.dataset}", list(test)
        elif pairs := PreparedData(RunFolder(model_folder).data).all_validation(translator.languages):
            name = "pairs held out of training"
        else:
            name, pairs = "training pairs, as the corpus is too small to hold any out", list(opened[0])
        sources, references = zip(*pairs, strict=True)
        bleu = bleu_metric(translator.languages and translator.languages[1], references)
        scores = score(translate_all(translator, sources, "Translating"), references, bleu)
        print(f"{scores}  on {len(pairs):,} {name}", file=stdout, flush=True)

        logger.info("\n3. Export")
        logger.info(f"Wrote {translator.export(base_path)}.")

        logger.info("\n4. Serve, and translate over gRPC")
        with Server("demo", base_path) as server, Client(server.address, "demo") as client:
            for text, translation in zip(sources, client.translate(sources[:_DEMO_SENTENCES]), strict=False):
                print(f"   {text}\n-> {translation}", file=stdout)
        print(_next_steps(model_folder, base_path, sources[0]), file=stdout)


def _next_steps(model_folder: Path, base_path: Path, sentence: str) -> str:
    script = Path(sys.argv[0]).name != "__main__.py"
    command = shlex.quote(sys.argv[0]) if script else f"{shlex.quote(sys.executable)} -m keras_transformer"
    echo = f"echo {shlex.quote(sentence)} |"
    model, base = shlex.quote(str(model_folder)), shlex.quote(str(base_path))
    return f"""
Next, translate with this model:
  {echo} {command} translate {model}
Serve it, and call it from another terminal:
  {command} serve --model_name=demo --model_base_path={base}
  {echo} {command} translate demo --server localhost:8500
Train on real sentences, which are downloaded, or on your own:
  {command} demo --dataset multi30k/en-de
  {command} train --source train.en --target train.de --out runs/mine"""
