"""Where synthetic pairs enter a run: as further corpora, beside the real ones."""

import itertools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from keras_transformer import atomic
from keras_transformer.data.cleaning import clean
from keras_transformer.data.encoded import chunks
from keras_transformer.data.readers.report import Pair
from keras_transformer.errors import UserError
from keras_transformer.languages.tags import Languages
from keras_transformer.progress import counted, logger, tracked
from keras_transformer.text.tokenizer import Sample
from keras_transformer.training.inputs import Inputs
from keras_transformer.training.routes import Routes
from keras_transformer.training.spool import Spool
from keras_transformer.training.synthesizer import (
    LineReport,
    Synthesizer,
    read_monolingual,
    warn_of_other_side,
)

Exclusions = Mapping[str, Iterable[tuple[str, str]]]

_LOOKED_AT = 300  # lines, to see which language a text is in


class Synthesis:
    """The work of a run's teacher and reverse model, if it has any. It is kept in `scratch`."""

    def __init__(self, inputs: Inputs, routes: Routes | None, scratch: Path) -> None:
        """Refuses a model or a file that will not do, so that the error does not wait for the corpus."""
        self._inputs, self._scratch, self._kept = inputs, scratch, scratch / "translations"
        self._route = routes.training[0] if routes else None  # of the monolingual files
        self._numbers = itertools.count(1)
        for route in routes.trained if routes else [None]:
            if inputs.teacher:
                inputs.teacher.asking(self._languages(route))
        if inputs.reverse:
            inputs.reverse.asking(self._languages(self._route, backwards=True))
        for path in (*inputs.monolingual, *inputs.back_translate):
            if not any(read_monolingual(path, inputs.encoding)):
                raise UserError(f"{path} is empty. Check that it was saved in full.")

    def applied_to(
        self, real: list[Spool], samples: Mapping[Languages | None, Sample], exclude: Exclusions
    ) -> list[Spool]:
        """The corpora to train on. The monolingual files' pairs are added to the `samples`."""
        inputs, corpora = self._inputs, list(real)
        if not (inputs.teacher or inputs.reverse):
            return corpora
        self._kept.mkdir(exist_ok=True)
        atomic.remove_leftovers(self._kept)
        # A synthetic pair never equals an excluded one, so each side is excluded by itself.
        self._exclude = {why: [(text, "") for pair in own for text in pair] for why, own in exclude.items()}
        self._real = {route: list(sample.items) for route, sample in samples.items()}
        texts = [(self._read(path, side=0), inputs.teacher, False) for path in inputs.monolingual]
        texts += [(self._read(path, side=1), inputs.reverse, True) for path in inputs.back_translate]
        if inputs.teacher:
            for spool in real:
                copy = spool.copy(f"{spool.name} (distilled)")
                corpora.append(self._translated(copy, inputs.teacher))
        for spool, model, backwards in texts:
            assert model is not None
            corpora.append(self._translated(spool, model, backwards, samples[self._route]))
        return corpora

    def _read(self, path: Path, side: int) -> Spool:
        spool = Spool(path.name + (" (back-translated)" if side else ""), self._scratch, self._route)
        spool.report = LineReport()
        lines = tracked(read_monolingual(path, self._inputs.encoding), f"Reading {path.name}")
        for chunk in chunks(clean(lines, spool.report, self._exclude), 10_000):
            if not spool.count:
                firsts = [pair.source for pair in chunk[:_LOOKED_AT]]
                warn_of_other_side(firsts, side, self._real[self._route], str(path))
            spool.append(chunk)
        if not spool.count:
            raise spool.nothing_left()
        return spool

    def _translated(
        self, given: Spool, model: Synthesizer, backwards: bool = False, sample: Sample | None = None
    ) -> Spool:
        """The sources of `given` with their translations. They are also written to a file, for the user."""
        spool = Spool(given.name, self._scratch, given.route)
        spool.report, languages = given.report, self._languages(given.route, backwards)
        lines = counted(given.count, "line")
        logger.info(
            f"{model.folder} translates {lines} of {given.name}. If you stop it, its work so far is kept."
        )
        pairs = model.translated(given.drain(), given.count, languages, self._kept, spool.report)
        if backwards:
            pairs = (Pair(translation, text, line) for text, translation, line in pairs)
        path = self._kept / f"pairs-{next(self._numbers)}.jsonl"
        with atomic.writing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
            for chunk in chunks(clean(pairs, spool.report, self._exclude), _LOOKED_AT):
                if not spool.count and (real := self._real.get(given.route)):
                    side = 0 if backwards else 1
                    outputs = [pair.source if backwards else pair.target for pair in chunk]
                    warn_of_other_side(outputs, side, real, f"What {model.folder} writes")
                spool.append(chunk)
                rows = ({"source": pair.source, "target": pair.target} for pair in chunk)
                file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
                if sample:
                    sample.extend(pair[:2] for pair in chunk)
        if not spool.count:
            raise spool.nothing_left()
        return spool

    def _languages(self, route: Languages | None, backwards: bool = False) -> Languages | None:
        languages = route or self._inputs.languages
        return (languages[1], languages[0]) if languages and backwards else languages
