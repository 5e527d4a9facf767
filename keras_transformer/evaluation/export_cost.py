"""What an int8 or a fast export gains and costs, measured before it is published."""

import time
from collections.abc import Sequence

from keras_transformer.errors import UserError
from keras_transformer.evaluation.scores import bleu_metric, score, translate_all
from keras_transformer.inference.base import BaseTranslator
from keras_transformer.progress import counted, say

_MOST_LINES = 3003
_LEAST_AGREEMENT = 50  # BLEU against the exact model; rounding alone leaves far more


def check_cost(
    exact: BaseTranslator,
    fast: BaseTranslator,
    pairs: Sequence[tuple[str, str | None]],
    language: str | None,
    name: str = "--fast",
) -> None:
    """Say what `fast`, under that `name`, costs. Without references, say how far it strays from `exact`."""
    sources, references = zip(*pairs[:_MOST_LINES], strict=True)
    outputs, seconds = [], []
    for title, model in ("Translating exactly", exact), (f"Translating with {name}", fast):
        model.translate(sources[:16], split=False)  # the first call is slow
        start = time.perf_counter()
        outputs.append(translate_all(model, sources, title))
        seconds.append(time.perf_counter() - start)
    bleu = bleu_metric(language, outputs[0])
    agreement = 100.0 if outputs[0] == outputs[1] else score(outputs[1], outputs[0], bleu).bleu
    if agreement < _LEAST_AGREEMENT:
        raise UserError(f"{name} scores BLEU {agreement:.1f} against the exact model, so was not written.")
    if references[0] is None:
        say(
            f"On {len(sources)} strings of the vocabulary's words, {name} scores BLEU {agreement:.1f} "
            "against the exact model. Give --source and --target, or --corpus, for its cost on real text."
        )
    else:
        before, after = (score(texts, references, bleu).bleu for texts in outputs)
        change = f"{after - before:+.2f}, from {before:.2f} to {after:.2f}"
        say(f"{name} changes BLEU by {change}, on {counted(len(sources), 'line')}.")
    say(f"Here it ran at {seconds[0] / seconds[1]:.2f} times the speed.")
