"""Second attempts that need only an engine's answers, and so work on any engine and through any server.

Both look further down a wider beam: where the model has copied a sentence, and where a near match of the
memory has outvoted the text, as "maximum" may do "minimum".
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from rapidfuzz.distance import Levenshtein

from keras_transformer.inference.recalling import Recalled, aligning, words_of
from keras_transformer.inference.requests import Engine, Request
from keras_transformer.inference.results import Hypothesis, Translation
from keras_transformer.inference.warnings import with_warnings
from keras_transformer.text.copying import is_copy, is_translation
from keras_transformer.text.glossary import Glossary
from keras_transformer.text.patterns import compiled
from keras_transformer.text.protection import PLACEHOLDER
from keras_transformer.text.sentences import whole_sentences

Translate = Callable[[list[Request]], list[Translation]]

_COPY_BEAM, _EXAMPLE_BEAM = 12, 6
_WORD = re.compile(r"\b(?!(?:an?|the)\b)\w+")  # A label's articles come and go with no change of meaning.
_CLOSE = 0.5  # An example that shares this much of the text's words may have been followed too far.
_SHORT = 3  # words; any example may be that close to so short a text
# An output translates an example, and not the text, if the model finds it this much likelier so (in nats).
# This was chosen with t5-small, on pairs that were held out of a memory of software messages.
_LIKELIER = 1.0


def without_copies(
    translate: Translate, requests: Sequence[Request], found: Sequence[Translation]
) -> dict[int, list[tuple[str, Translation]]]:
    """For each row in which a copied sentence could be translated, all its sentences and their results."""
    apart = {row: own for row, pair in enumerate(zip(requests, found, strict=True)) if (own := _apart(*pair))}
    sentences = [one for own in apart.values() for one in own]
    several = iter(translate([one for own in apart.values() if len(own) > 1 for one in own]))
    results = [found[row] if len(own) == 1 else next(several) for row, own in apart.items() for _ in own]
    copied = {
        index: one
        for index, one in enumerate(sentences)
        if is_copy(one.text, results[index].text, one.direction.languages)
    }
    chosen = {}
    for index, others in _hypotheses(translate, copied, _COPY_BEAM).items():
        if better := [one for one in others if is_translation(sentences[index].text, one.text)]:
            chosen[index] = better[0]
    for index, result in _as_results(translate, sentences, results, chosen).items():
        results[index] = result
    amended, done = {}, 0
    for row, own in apart.items():
        places, done = range(done, done + len(own)), done + len(own)
        if not chosen.keys().isdisjoint(places):
            amended[row] = [(sentences[index].text, results[index]) for index in places]
    return amended


def _apart(request: Request, found: Translation) -> list[Request]:
    """A request for each of its sentences, if one was copied and the options allow a second attempt."""
    options, languages = request.options, request.direction.languages
    is_bound = request.target_prefix or options.sampling or options.max_length
    if is_bound or not options.split or options.protect is False or not languages:
        return []
    sentences = whole_sentences(request.text, languages[0])
    if "".join(sentences) != request.text or not any(
        is_copy(one, found.text, languages) for one in sentences
    ):
        return []
    starts = accumulate(map(len, sentences), initial=request.start)
    return [request._replace(text=one, start=start) for one, start in zip(sentences, starts, strict=False)]


def without_misleading(
    engine: Engine, translate: Translate, requests: Sequence[Request], found: Sequence[Translation]
) -> dict[int, Translation]:
    """For each row that its examples have misled, the best hypothesis that follows the text.

    If there is none, it is the translation by the model alone, unless that is no better.
    """
    guided = [row for row, one in enumerate(requests) if one.examples and not one.options.sampling]
    first = _faults(engine, [(requests[row], found[row].text) for row in guided])
    counts = {row: count for row, count in zip(guided, first, strict=True) if count}
    others = _hypotheses(translate, {row: requests[row] for row in counts}, _EXAMPLE_BEAM)
    tried = [(row, one) for row, own in others.items() for one in own]
    chosen: dict[int, Hypothesis] = {}
    later = _faults(
        engine, [(requests[row], one.text) for row, one in tried], [found[row].text for row, _ in tried]
    )
    for (row, one), count in zip(tried, later, strict=True):
        if not count:
            chosen.setdefault(row, one)
    rest = [row for row in counts if row not in chosen]
    alone = zip(rest, translate([requests[row]._replace(examples=()) for row in rest]), strict=True)
    plain = {row: one for row, one in alone if _signs(requests[row], one.text) < counts[row]}
    return _as_results(translate, requests, found, chosen) | plain


def _faults(
    engine: Engine, outputs: list[tuple[Request, str]], in_place_of: Sequence[str] | None = None
) -> list[int]:
    """For each output, how many signs there are that an example has taken the text's place.

    A hypothesis must fit the text clearly better than those that misled the output it is `in_place_of`.
    """
    judged = in_place_of or [output for _, output in outputs]
    rivals = [[*_followed(request, text)] for (request, _), text in zip(outputs, judged, strict=True)]
    asked = [
        (Request(source, request.direction), output)
        for (request, output), own in zip(outputs, rivals, strict=True)
        for source in ([request.text, *own] if own else [])
    ]
    scores = iter(engine.score([one for one, _ in asked], [text for _, text in asked]) if asked else [])
    counts = []
    for (request, output), own in zip(outputs, rivals, strict=True):
        given, *others = [next(scores).log_probability for _ in range(len(own) + 1)] if own else [0.0]
        margin = -2 * _LIKELIER if in_place_of else _LIKELIER
        counts.append(any(one - given > margin for one in others) + _signs(request, output))
    return counts


def _followed(request: Request, output: str) -> Iterator[str]:
    """The sources of the examples whose targets the output differs from less than the text does from them."""
    text, written = _words(request.text), _words(output)
    for source, target in request.examples:
        words = _words(source)
        is_close = len(text) <= _SHORT or Levenshtein.normalized_similarity(text, words) >= _CLOSE
        if is_close and Levenshtein.distance(written, _words(target)) < Levenshtein.distance(text, words):
            yield source


def _signs(request: Request, output: str) -> int:
    """Those that need no model: a placeholder, number, name or negation that is not the text's."""
    own, written = (
        Counter(one[0] for one in compiled(PLACEHOLDER).finditer(text)) for text in (request.text, output)
    )
    checked = with_warnings(Translation(output, 0.0, False, ()), request._replace(glossary=Glossary()), None)
    return bool(written - own) + ("number" in checked.warnings) + ("match" in checked.warnings)


def _words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def _hypotheses(
    translate: Translate, requests: Mapping[int, Request], beam: int
) -> dict[int, tuple[Hypothesis, ...]]:
    wide = [
        one._replace(options=replace(one.options, beam_size=beam, n_best=beam, align=False))
        for one in requests.values()
    ]
    return {row: one.alternatives for row, one in zip(requests, translate(wide), strict=True)}


def _as_results(
    translate: Translate,
    requests: Sequence[Request],
    found: Sequence[Translation],
    chosen: Mapping[int, Hypothesis],
) -> dict[int, Translation]:
    """Each chosen hypothesis comes before those `found`. To align one, the model reads it once more."""
    results = {}
    for row, best in chosen.items():
        others = (one for one in found[row].alternatives if one.text != best.text)
        results[row] = Translation(
            best.text, best.score, False, (best, *others)[: requests[row].options.n_best]
        )
    read = [row for row in chosen if requests[row].options.align]
    forced = translate([aligning(Recalled(requests[row], chosen[row].text)) for row in read])
    for row, aligned in zip(read, forced, strict=True):
        is_spelt = aligned.text == chosen[row].text  # Then the confidences are the model's too.
        words = aligned.words if is_spelt else words_of(chosen[row].text, requests[row], aligned)
        results[row] = replace(results[row], words=words)
    return results
