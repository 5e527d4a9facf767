"""`keras-transformer demo`."""

import itertools
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from keras_transformer.cli import options
from keras_transformer.cli.corpora import CorpusFlags
from keras_transformer.cli.output import json_line, utf8_stdout
from keras_transformer.cli.startup import import_frameworks
from keras_transformer.cli.train import training_inputs
from keras_transformer.data.corpus import ParallelCorpus
from keras_transformer.data.generated import generated_pairs
from keras_transformer.progress import say
from keras_transformer.runtime import require_decoding

_SHOWN = 4


def demo(
    source: options.Source = None,
    target: options.Target = None,
    corpora: options.Corpora = None,
    dataset: options.Dataset = None,
    languages: options.Languages = None,
    encoding: options.Encoding = None,
    columns: options.Columns = None,
    minutes: Annotated[float, typer.Option(metavar="M", help="How long to train.")] = 3,
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Where to write. By default, a new folder in demo/.")
    ] = None,
) -> None:
    """Train, score, export, serve and translate over gRPC. With no corpus it needs no network."""
    import_frameworks()
    require_decoding()
    from keras_transformer.client import Client
    from keras_transformer.data.multi30k import local_copy
    from keras_transformer.evaluation.scores import bleu_metric, score, translate_all
    from keras_transformer.server.app import Server
    from keras_transformer.training import recipe, run
    from keras_transformer.translator import Translator

    settings = {"preset": "tiny", "minutes": minutes, "valid_size": 300}
    given = recipe.gather(None, (), settings)
    out = out or next(path for n in itertools.count(1) if not (path := Path("demo", str(n))).exists())
    model_folder, base_path = out / "model", out / "export"
    if not (source or target or corpora or dataset):
        if copy := local_copy():
            say(f"Using Multi30k, English to German, from {copy}.")
            dataset = "multi30k/en-de"
        else:
            say("No local Multi30k: using a generated corpus of numbers and dates, English to German.")
            corpora, languages = [_write_generated(out / "generated.jsonl")], ("en", "de")
            given["vocab_size"] = 500
    opened = CorpusFlags(source, target, corpora, dataset, languages, encoding, columns).open()

    say("\n1. Train")
    if stopped_by := run.train(training_inputs(opened, [], dataset), given, model_folder):
        say(f"Add --out {shlex.quote(str(out))} to resume this demo.")
        raise typer.Exit(128 + stopped_by)

    with utf8_stdout() as stdout:
        say("\n2. Score")
        translator = Translator.load(model_folder)
        name, pairs = _unseen(opened, dataset, model_folder)
        sources, references = zip(*pairs, strict=True)
        bleu = bleu_metric(translator.languages and translator.languages[1], references)
        scores = score(translate_all(translator, sources, "Translating"), references, bleu)
        print(f"{scores}  on {len(pairs):,} {name}", file=stdout, flush=True)

        say("\n3. Export")
        say(f"Wrote {translator.export(base_path)}.")

        say("\n4. Serve, and translate over gRPC")
        with Server("demo", base_path) as server, Client(server.address, "demo") as client:
            for text, translation in zip(sources, client.translate(sources[:_SHOWN]), strict=False):
                print(f"   {text}\n-> {translation}", file=stdout)
        print(_next_steps(model_folder, base_path, sources[0]), file=stdout)


def _write_generated(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        lines = (json_line({"translation": {"en": en, "de": de}}) for en, de in generated_pairs(20_000))
        path.write_text("".join(lines), encoding="utf-8")
    return path


def _unseen(
    opened: list[ParallelCorpus], dataset: str | None, model_folder: Path
) -> tuple[str, list[tuple[str, str]]]:
    """The data set's test split if there is one, else the pairs that training held out."""
    from keras_transformer.data.datasets import MissingSplit
    from keras_transformer.training.folder import RunFolder
    from keras_transformer.training.preparation import Prepared

    try:
        if dataset:
            test = ParallelCorpus.from_dataset(dataset, "test", languages=opened[-1].languages)
            return f"test pairs of {dataset}", list(test)
    except MissingSplit:
        pass
    if held_out := Prepared(RunFolder(model_folder).data).all_validation():
        return "pairs held out of training", held_out
    return "training pairs, as the corpus is too small to hold any out", list(opened[0])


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
