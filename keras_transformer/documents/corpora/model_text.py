"""The text that a model gets of a corpus's pairs, which is the text that it will get from a document.

`translate` takes a message's access key and tags away, gives the model each line by itself, and puts X1, X2
and so on in place of whatever must be copied. The engine then does the same for names and paths, sentence by
sentence. The count of a plural form is a number of that form. The same code runs here on each source, and
its target is changed to match.

Ordinary prose stays as it is. A corpus may be many joined end to end, so each stretch is judged by itself.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from keras_transformer.data.corpus import ParallelCorpus
from keras_transformer.data.encoded import chunks
from keras_transformer.data.readers.report import Pair, PluralPair, Report
from keras_transformer.data.sentence_pairs import TextPair, are_paragraphs, correspond, sentence_pairs
from keras_transformer.documents.formats import icu
from keras_transformer.documents.formats.access_keys import markers_of
from keras_transformer.documents.formats.po_messages import Msgid, plural_form
from keras_transformer.documents.markup.placeholders import numbered, with_numbers
from keras_transformer.documents.markup.translating import STAND_IN, ModelText, model_text
from keras_transformer.documents.segments import Sample
from keras_transformer.languages.tags import Languages
from keras_transformer.memory.forms import Form
from keras_transformer.text import stand_ins
from keras_transformer.text.casing import TITLE_CASE, recased
from keras_transformer.text.glossary import Glossary
from keras_transformer.text.patterns import matches
from keras_transformer.text.protection import FOR_ANY_MODEL
from keras_transformer.text.tokenizer import Tokenizer

_Screen = Callable[[list[Pair]], list[Pair]]

_STRETCH, _SAMPLE = 2000, 500  # pairs, and the most of those by which a stretch is judged
_SHARE_WITH_MARKUP = 0.02
_MAX_CHARACTERS = 5000  # Cleaning drops a longer text.
_MAY_HAVE_MARKUP = re.compile(r"[<&_~%{$`\\*\[§\0-\x1f♪♫]|://|  |(?<!\w)-|^[–—•>]")
_TAG = re.compile(r"</[A-Za-z\d][\w:-]*>|<[A-Za-z\d][^<>]*/>|<br>")
_SMALL_NAME = re.compile(r"\b[a-z]\w*_\w+")
_NUMBER = re.compile(r"(?<![\dX])\d+(?:\.\d+)?")
_NO_TERMS = Glossary({})

_CHANGED = "As in a document, the model gets {} without keys and tags, and with X1, X2 for what it must copy."
_CUT = "Cut {} into sentences or lines."
_WORDLESS = "it has no words for the model"
_UNMATCHED = "its target lacks a placeholder or some code"


class ScoredPair(NamedTuple):
    """A text as the model gets it from a document, its reference, and the corpus's pair that they are of."""

    source: str
    target: str
    original: TextPair
    is_whole: bool  # whether it is to be translated as one sentence, as the lines of a published test set are


def training_pairs(
    corpus: ParallelCorpus,
    report: Report,
    screen: _Screen = list,
    is_excluded: Callable[[TextPair], bool] | None = None,
    cut: bool = True,
) -> Iterator[Pair]:
    """The pairs to train on, before cleaning. What is changed or left out is counted in `report`.

    `screen` gets each stretch as the file has it, and returns the pairs to go on with. A plural form that
    `is_excluded` gets no number, since `in_every_form` has it with none, and cleaning must recognise it.
    A model that does not split paragraphs must learn them whole, which it does without `cut`.
    """
    for stretch in _stretches(corpus, report, screen):
        if stretch.is_as_given:
            yield from stretch.pairs
            continue
        report.has_markup |= stretch.has_markup
        for pair, lines in stretch.lines(report, is_strict=True):
            if is_excluded and stretch.markers is not None and _has_plural(pair):
                plain = _as_sentences(pair, stretch.markers)
                if any(map(is_excluded, plain)):
                    lines = plain
            found = (
                [one for line in lines for one in sentence_pairs(*line, corpus.languages)] if cut else lines
            )
            if len(found) > 1:
                report.tally(_CUT)
            if stretch.has_markup:
                found = [one for sentence in found if (one := _protected(*sentence))]
                if not found:
                    report.skip(_WORDLESS, pair)
                elif " ".join(source for source, _ in found) != pair.source:
                    report.tally(_CHANGED)
            yield from (Pair(source, target, pair.line) for source, target in found)


class ForTraining:
    """A reader of a corpus's `training_pairs`."""

    kind = "pairs for training"

    def __init__(self, corpus: ParallelCorpus, cut: bool) -> None:
        self._corpus, self._cut, self.languages = corpus, cut, corpus.languages

    def rows(self, report: Report) -> Iterator[Pair]:
        return training_pairs(self._corpus, report, cut=self._cut)


def scored_pairs(corpus: ParallelCorpus, report: Report) -> Iterator[ScoredPair]:
    """The pairs to score a model on. Its engine cuts them into sentences and protects them itself."""
    for stretch in _stretches(corpus, report):
        for pair, lines in stretch.lines(report, is_strict=False):
            if lines != [pair[:2]]:
                report.tally(_CHANGED)
            yield from (ScoredPair(*line, pair[:2], stretch.is_as_given) for line in lines)


def in_usual_case(pairs: Iterable[Pair], tokenizer: Tokenizer, kept: Container[str] = ()) -> Iterator[Pair]:
    """The engine's last step, which needs the vocabulary: a source in Title Case gets ordinary case.

    A word in capitals stays, since its translation has them too. So does a source that is among `kept`.
    """
    for pair in pairs:
        is_title = matches(TITLE_CASE, pair.source) and pair.source not in kept
        if is_title and not (found := recased(pair.source, tokenizer, after_prefix=False)).unstressed:
            pair = pair._replace(source=found.text)
        yield pair


def in_every_form(pairs: Iterable[TextPair]) -> list[TextPair]:
    """Pairs that must not be trained on, and whatever `training_pairs` might make of them in any corpus.

    A pair with a blank side stands for a text in one language.
    """
    found = list(pairs)
    markers = markers_of(text for pair in found for text in pair)
    for source, target in found[:]:
        text, translation = source or target, target or source
        forms = sentence_pairs(text, translation, None)
        forms += _as_sentences(Pair(text, translation, 0), markers)
        others = dict.fromkeys(form for form in forms if form != (text, translation))
        found += (form if source and target else (form[0], "") for form in others)
    return found


def _as_sentences(pair: Pair, markers: Collection[str]) -> list[TextPair]:
    """What the model would get of a message whose languages are not known."""
    with suppress(Unfit):
        lines = _lines(pair, markers, None, is_strict=False)
        sentences = (one for line in lines for one in sentence_pairs(*line, None))
        return [one for sentence in sentences if (one := _protected(*sentence))]
    return []


def _has_plural(pair: Pair) -> bool:
    return isinstance(pair, PluralPair) or icu.is_complex(pair.source)


class Unfit(Exception):
    """A pair is of no use. The message says why."""


class _Stretch(NamedTuple):
    """Neighbouring pairs of one file."""

    pairs: list[Pair]
    markers: Collection[str] | None  # those of its access keys, or None if it has no markup to take away
    has_markup: bool  # or had, before its reader took that away
    is_as_given: bool  # whether it is ordinary prose, a sentence a pair
    languages: Languages | None = None  # which decide on a message's plural forms

    def lines(self, report: Report, is_strict: bool) -> Iterator[tuple[Pair, list[TextPair]]]:
        for pair in self.pairs:
            try:
                yield pair, _lines(pair, self.markers, self.languages, is_strict)
            except Unfit as reason:
                report.skip(str(reason), pair)


def _stretches(corpus: ParallelCorpus, report: Report, screen: _Screen = list) -> Iterator[_Stretch]:
    for holds, pairs in corpus.by_file(report):
        for own in filter(None, map(screen, chunks(pairs, _STRETCH))):
            sample = own[:: len(own) // _SAMPLE + 1]
            if holds == "messages" or (holds == "text" and _has_markup(sample)):
                yield _Stretch(own, markers_of(pair.source for pair in own), True, False, corpus.languages)
            else:
                yield _Stretch(own, None, holds == "pages", holds == "text" and not are_paragraphs(sample))


def _has_markup(pairs: Sequence[Pair]) -> bool:
    """Whether enough pairs have a key, or a tag or placeholder on both sides. AT&T and a < b are neither."""

    def shows_it(source: str, target: str) -> bool:
        if not _MAY_HAVE_MARKUP.search(source):
            return False
        if any(tag in target for tag in _TAG.findall(source)):
            return True
        if any(one[0] in "%{" for one in set(numbered(source)).intersection(numbered(target))):
            return True
        # Books in plain text have _stressed_ words, and markers_of takes none of those for a key.
        return any(source.count(marker) == 1 for marker in markers_of([source])) or _has_keys(source, target)

    return sum(shows_it(source, target) for source, target, _ in pairs) >= _SHARE_WITH_MARKUP * len(pairs)


def _has_keys(source: str, target: str) -> bool:
    """Whether both sides of a label have a key inside a word, as E&xit and Be&enden do."""
    form = Form.of_source(source, target)
    is_inside = bool(form.key and source[0].isupper() and form.key.letter.islower() and source.count(" ") < 4)
    return is_inside and Form.of_target(target, form).key is not None and source != target


def _lines(
    pair: Pair, markers: Collection[str] | None, languages: Languages | None, is_strict: bool
) -> list[TextPair]:
    """Each line that the model gets of a source, with its part of the target."""
    source, target = pair[:2]
    if markers is None or not (source and target) or max(len(source), len(target)) > _MAX_CHARACTERS:
        return [(source, target)]
    if not (_MAY_HAVE_MARKUP.search(source) or _MAY_HAVE_MARKUP.search(target)):
        return [(source, target)]
    try:
        ours = _message(source, target, markers, languages)
        samples: tuple[Sample, ...] = ()
        if languages and isinstance(pair, PluralPair) and pair.numbers:
            singular, plural = (_message(pair.sources[end], target, markers, languages) for end in (0, -1))
            ours, samples = plural_form(singular, plural, pair.numbers)
            source = ours.text
        if ours.has_key:  # A translator may put the key anywhere, even where it looks like a name's _.
            target = Form.of_target(target, Form.of_source(source, target)).text
        # In ICU's syntax, both sides get the branches of the target language, in the same order.
        theirs = _message(target, source, markers, languages and (languages[1], languages[1]))
    except ValueError:
        raise Unfit("it is not a valid ICU message") from None
    sources, targets = _branches(ours, samples if languages else None), _branches(theirs, None)
    if len(sources) != len(targets):  # The last branch is `other`, which every language has.
        sources, targets = sources[-1:], targets[-1:]
    lines = [line for two in zip(sources, targets, strict=True) for line in paired_lines(*two, is_strict)]
    if not lines:
        raise Unfit(_WORDLESS)
    return lines


def _message(text: str, other: str, markers: Collection[str], languages: Languages | None) -> Msgid:
    """A name such as file_name that the other side repeats has no key."""
    if "_" in text and any(name in other for name in _SMALL_NAME.findall(text)):
        markers = set(markers) - {"_"}
    return Msgid(text, markers, languages, reorders=False)


def _branches(message: Msgid, samples: Sequence[Sample] | None) -> list[ModelText]:
    """A count gets the number of its ICU branch or of `samples`, but a stand-in if those are None."""
    return [
        model_text(
            one.content, partial(message.spelling, one), () if samples is None else one.samples or samples
        )
        for one in message.messages
    ]


def paired_lines(source: ModelText, target: ModelText, is_strict: bool = False) -> list[TextPair]:
    """The lines of both, in which the target's stand-ins have the names of the source's.

    If the lines do not correspond, each side is joined into one. With `is_strict`, a target that lacks one of
    the source's stand-ins is refused, since it would teach the model to lose them.
    """
    if not source.lines:
        return []
    names = _names_in_source(source, target)
    lines = target.lines or [" ".join(target.originals)]  # It may be all code, as <Kein Name> seems to be.
    targets = [STAND_IN.sub(lambda one: names.get(one[0], one[0]), line) for line in lines]
    whole = " ".join(source.lines), " ".join(targets)
    ours, theirs = ({*STAND_IN.findall(side), *_NUMBER.findall(side)} for side in whole)
    for name in sorted((ours - theirs) & source.originals.keys()):
        # The target may have it as plain text, as in "-v-Option" or without the quotes around code.
        bare = re.escape(source.originals[name].strip("`'") or name)
        text, found = re.subn(rf"(?<!\w){bare}(?!\w)", name, "\n".join(targets), count=1)
        if is_strict and not found:
            raise Unfit(_UNMATCHED)
        targets = text.split("\n")
    if len(targets) > 1 and correspond(source.lines, targets):
        return list(zip(source.lines, targets, strict=True))
    return [(whole[0], " ".join(targets))]


def _names_in_source(source: ModelText, target: ModelText) -> dict[str, str]:
    """For each of the target's stand-ins, the source's for the same thing, or else what it stands for."""
    waiting = defaultdict(list)
    for name, key in _keys(source):
        waiting[key].append(name)
    names = {name: waiting[key].pop(0) for name, key in _keys(target) if waiting[key]}
    ours = [name for name in source.originals if name not in names.values()]
    theirs = [name for name in target.originals if name not in names]
    if len(ours) == len(theirs):  # Translators change <file> to <Datei>, and a link to their language's page.
        names.update(zip(theirs, ours, strict=True))
    return target.originals | names


def _keys(text: ModelText) -> Iterator[TextPair]:
    """Each stand-in's name, and what identifies its original. The second %s is the same as %2$s."""
    return zip(text.originals, with_numbers(text.originals.values()), strict=True)


def _protected(source: str, target: str) -> TextPair | None:
    """A sentence as the engine shows it to the model, and its target. None if the engine copies it whole."""
    protected = stand_ins.protect(source, FOR_ANY_MODEL, _NO_TERMS, "", False, None, {})
    if protected.copied:
        return None
    changed = protected.with_stand_ins(target, FOR_ANY_MODEL)
    # A translator may have changed a file's name, or parted two neighbours that share a stand-in.
    if protected.crowded or protected.lacks_stand_ins(changed):
        return source, target
    return protected.text, changed
