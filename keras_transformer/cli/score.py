"""`keras-transformer score`."""

import dataclasses
from typing import Annotated

import typer

from keras_transformer.cli import options
from keras_transformer.cli.corpora import CorpusFlags
from keras_transformer.cli.output import json_line, utf8_stdout
from keras_transformer.cli.startup import import_frameworks
from keras_transformer.progress import Progress, say

_AT_ONCE = 1024


def score(
    model: options.AnyModel,
    source: options.Source = None,
    target: options.Target = None,
    corpora: options.Corpora = None,
    dataset: options.Dataset = None,
    languages: options.Languages = None,
    encoding: options.Encoding = None,
    columns: options.Columns = None,
    split: options.Split = "test",
    as_json: Annotated[
        bool, typer.Option("--json", help="Write JSON Lines with log_probability, length and truncated.")
    ] = False,
) -> None:
    """Print the log-probability of each pair's target given its source, one line for one pair."""
    flags = CorpusFlags(source, target, corpora, dataset, languages, encoding, columns)
    import_frameworks()
    from keras_transformer.evaluation.opening import open_model

    scorer = open_model(model)
    pairs, _ = flags.all_pairs(scorer, split)
    with utf8_stdout() as stdout, Progress("Scoring", len(pairs)) as shown:
        for start in range(0, len(pairs), _AT_ONCE):
            shown.update(start)
            found = scorer.score(*zip(*pairs[start : start + _AT_ONCE], strict=True))
            for number, one in enumerate(found, start + 1):
                if one.truncated:
                    say(f"warning: pair {number} is too long, and only its beginning is scored")
                stdout.write(
                    json_line(dataclasses.asdict(one)) if as_json else f"{one.log_probability:.4f}\n"
                )
