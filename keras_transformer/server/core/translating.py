"""One version of a translator as every route uses it: with the server's memory and glossary, and counted."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from keras_transformer.artifacts import Arrays
from keras_transformer.inference.options import MAX_TEXT_BYTES, SearchDefaults
from keras_transformer.inference.requests import UNHURRIED, Request, RunOptions
from keras_transformer.inference.results import Translation
from keras_transformer.inference.signatures import SignatureEngine, run_signature
from keras_transformer.inference.translating import translate_as_given
from keras_transformer.inference.warnings import with_warnings
from keras_transformer.languages.choosing import Prose
from keras_transformer.languages.directions import Direction, LanguageRequest
from keras_transformer.languages.tags import Languages
from keras_transformer.server.core.servable import Call
from keras_transformer.server.core.wording import Wording, WordingFiles
from keras_transformer.text.glossary import Glossary
from keras_transformer.translator import Translator

TRANSLATING_SIGNATURES = ("serving_default", "beam_search", "with_examples", "sample")


@dataclass(frozen=True)
class ServedTranslator:
    """`count` is told of each translation and its direction. It is None if the server has no metrics."""

    engine: SignatureEngine  # Its calls are queued and batched like any client's.
    search: SearchDefaults
    files: WordingFiles
    count: Callable[[Languages | None, Translation], None] | None
    check: Callable[[], None]  # It raises once the client has gone, or its deadline has passed.

    def wording(self, direction: Direction) -> Wording:
        memory, glossary = self.files.wording(direction.languages)
        return Wording(memory and memory.interruptible(self.check), glossary)

    def translate(
        self,
        texts: Sequence[str],
        asked: LanguageRequest,
        terms: Glossary | None = None,
        is_repeat: bool = False,
        **options: Any,
    ) -> list[Translation]:
        """`Translator.search`, for the routes that take text. A client's `terms` overrule the server's."""
        direction = self.engine.directions.choose(asked)
        memory, glossary = self.wording(direction)
        found = Translator.from_engine(self.engine).search(
            map(Prose, texts),  # A leading >>tag<< must not override the languages.
            memory=memory,
            glossary=with_terms(terms, glossary, "\n".join(texts)) if terms else glossary,
            source_language=asked.source,
            target_language=asked.target,
            **options,
        )
        if self.count and not is_repeat:
            for one in found:
                self.count(direction.languages, one)
        return found

    def predict(self, call: Call, run: Callable[[], Arrays]) -> Arrays:
        """The outputs of a translating signature. `run` gives those of the model alone."""
        directions = self.engine.directions
        read = [directions.read(_decoded(text)) for text in call.inputs["text"].flat]
        used = {direction.languages for direction, _ in read if direction}
        if any(one.memory or one.glossary for one in map(self.files.wording, used)):
            align = bool({"alignments", "confidences"} & set(call.outputs))
            engine = _WithWording(self.engine.run, directions, served=self)
            return run_signature(engine, call.signature, call.inputs, RunOptions(align=align))
        outputs = run()
        if self.count:
            self.count_checked(_answered(call.inputs, read, outputs))
        return outputs

    def count_checked(self, answered: Iterable[tuple[Request, Translation]]) -> None:
        """A signature gives no warnings, so they are found here. Approved text has had its check."""
        for request, one in answered:
            if self.count and request.text:
                checked = one if one.match == 1 else with_warnings(one, request, None)
                self.count(request.direction.languages, checked)


def with_terms(own: Glossary, served: Glossary, text: str) -> Glossary:
    """A client's terms, and after them those of the server's that the text may have."""
    return Glossary([*own.terms, *served.for_text(text).terms]) if served else own


@dataclass(frozen=True)
class _WithWording(SignatureEngine):
    """The engine of `served`, for rows that have come without the server's memory and glossary."""

    served: ServedTranslator = field(kw_only=True)

    def translate(self, requests: Sequence[Request], run: RunOptions = UNHURRIED) -> list[Translation]:
        requests = list(map(self._with_wording, requests))
        found: dict[int, Translation] = {}
        for has_terms in (False, True):  # Terms need a slower signature, which the other rows are spared.
            rows = [row for row, request in enumerate(requests) if bool(request.glossary) == has_terms]
            own = translate_as_given(self.served.engine, [requests[row] for row in rows])
            found.update(zip(rows, own, strict=True))
        self.served.count_checked((requests[row], one) for row, one in found.items())
        return [found[row] for row in range(len(requests))]

    def _with_wording(self, request: Request) -> Request:
        memory, glossary = self.served.wording(request.direction)
        if not request.options.sampling:  # A sample cannot be made to hold a term.
            request = request._replace(glossary=with_terms(request.glossary, glossary, request.text))
        return request._replace(memory=memory)


def _answered(
    inputs: Arrays, read: list[tuple[Direction | None, str]], outputs: Arrays
) -> Iterable[tuple[Request, Translation]]:
    """Each row, as far as its warnings depend on it."""
    best = outputs["translations"][:, 0] if "translations" in outputs else outputs["translation"]
    glossaries = list(inputs["glossary"].flat) if "glossary" in inputs else []
    for row, ((direction, text), written, truncated) in enumerate(
        zip(read, best.flat, outputs["truncated"].flat, strict=False)
    ):
        lines = _decoded(glossaries[row]).split("\n") if row < len(glossaries) else []
        terms = Glossary(line.split("\t")[:2] for line in lines if "\t" in line)
        if direction:
            yield (
                Request(text, direction, glossary=terms),
                Translation(_decoded(written), 0, bool(truncated), ()),
            )


def _decoded(text: bytes) -> str:
    return text[:MAX_TEXT_BYTES].decode(errors="replace")
