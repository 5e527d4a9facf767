"""A student beside its teacher: quality, speed and size."""

import time
from pathlib import Path
from typing import NamedTuple

from keras_transformer import artifacts
from keras_transformer.evaluation.scores import bleu_metric, score, translate_all
from keras_transformer.languages.tags import Languages, describe_direction
from keras_transformer.progress import counted
from keras_transformer.training.folder import RunFolder
from keras_transformer.training.plan import Plan
from keras_transformer.training.preparation import Pairs, Prepared
from keras_transformer.training.synthesizer import Synthesizer

_MOST_PAIRS = 1000  # in each direction: a large teacher takes minutes over more


class Standing(NamedTuple):
    """One model's figures."""

    beam_size: int
    bleu: float
    sentences_a_second: float
    megabytes: float


def comparison(teacher: Synthesizer, out: Path) -> str:
    """A table for each direction of the validation sets of the run in `out`."""
    folder = RunFolder(out)
    plan, data = Plan.read(folder), Prepared(folder.data)
    student = Synthesizer(out, teacher.quantization)
    tables = []
    for languages in dict.fromkeys(data.routes.values()) or [plan.directions.languages]:
        if not (pairs := data.all_validation(languages)[: min(_MOST_PAIRS, plan.recipe.valid_size)]):
            continue
        lines = [
            f"On {counted(len(pairs), 'validation pair')}{describe_direction(languages)}, "
            f"in {teacher.quantization}:",
            "         Beam    BLEU  Sentences a second  Megabytes in float32",
        ]
        for name, model in ("Teacher", teacher), ("Student", student):
            lines.append(
                "{}  {:4}  {:6.2f}  {:18,.1f}  {:20,.1f}".format(name, *_measure(model, pairs, languages))
            )
        tables.append("\n".join(lines))
    return "\n\n".join(tables) or "There are no validation pairs to compare the teacher and the student on."


def _measure(model: Synthesizer, pairs: Pairs, languages: Languages | None) -> Standing:
    sources, references = zip(*pairs, strict=True)
    translator, options = model.open(), model.asking(languages)
    translator.search(sources[:16], split=False, **options)  # the first call is slow
    began = time.perf_counter()
    translations = translate_all(translator, sources, f"Measuring {model.folder}", **options)
    seconds = time.perf_counter() - began
    bleu = score(translations, references, bleu_metric(languages[1] if languages else None, references)).bleu
    manifest = artifacts.read_manifest(model.folder)
    size = (model.folder / manifest["files"]["weights"]["name"]).stat().st_size
    return Standing(manifest["search"]["beam_size"], bleu, len(pairs) / seconds, size / 1e6)
