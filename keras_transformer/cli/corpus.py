"""The `corpus` command."""

from keras_transformer.cli import options
from keras_transformer.cli.corpora import CorpusFlags, direction
from keras_transformer.cli.output import json_line, utf8_stdout
from keras_transformer.cli.startup import import_frameworks
from keras_transformer.formats.report import Report
from keras_transformer.progress import counted, say


def corpus(
    source: options.Source = None,
    target: options.Target = None,
    corpora: options.Corpora = None,
    dataset: options.Dataset = None,
    languages: options.Languages = None,
    encoding: options.Encoding = None,
    columns: options.Columns = None,
    split: options.Split = "train",
) -> None:
    """Print a corpus's pairs as they are read, as JSON Lines. What was skipped, and why, goes to stderr."""
    if dataset:
        import_frameworks()
    opened = CorpusFlags(source, target, corpora, dataset, languages, encoding, columns).open(split)
    with utf8_stdout() as stdout:
        for parallel in opened:
            report = Report()
            count = blank = first_blank = 0
            for pair in parallel.read(report):
                stdout.write(json_line({"source": pair.source, "target": pair.target}))
                count += 1
                if not (pair.source and pair.target):
                    blank, first_blank = blank + 1, first_blank or pair.line
            stdout.flush()
            if blank:
                report.note(
                    f"Blank on a side, so dropped in training: {blank:,}, first on line {first_blank}."
                )
            say(f"{parallel.name}: {counted(count, 'pair')}{direction(parallel.languages)}")
            for line in report.lines():
                say(f"  {line}")
