"""Translating plain text line for line, as it arrives. Lines that wrap one sentence are translated as one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace

from keras_transformer.documents.outcomes import Translate
from keras_transformer.documents.report import Origin, Text
from keras_transformer.errors import UserError
from keras_transformer.files.reading import MAX_LINE
from keras_transformer.inference.requests import Request
from keras_transformer.inference.results import Hypothesis, Translation, warning_codes
from keras_transformer.progress import Progress, logger
from keras_transformer.text.patterns import compiled
from keras_transformer.text.sentences import LEAD, continued_lines
from keras_transformer.text.wrapping import NEIGHBOURS, unwrapped, wrapped_like

TITLE = "Translating"
_BATCH_LINES = 512
_BATCH_CHARACTERS = 200_000
_MOST_JOINED = 200  # A longer chain of lines is cut, so that memory does not grow with the input.


def translate_lines(
    arriving: Iterable[list[Request]],
    has_more: Callable[[], bool],
    name: str,
    translate: Translate,
    report: Callable[[Text], None],
    total: int | None = None,
) -> Iterator[list[Translation]]:
    """A result for each line. `has_more` says whether more input can be read without waiting for it.

    With a `total`, progress is shown.
    """
    done = 0
    with Progress(TITLE, total) if total else nullcontext() as progress:
        for chains in _in_chains(arriving, has_more):
            left = iter(chains)
            for batch in _batches(list(map(_as_one, chains))):
                results = []
                for whole, found, chain in zip(batch, translate(batch), left, strict=False):
                    for line, request in enumerate(chain, done + 1):
                        if request.start + len(request.text) >= MAX_LINE:
                            logger.warning(
                                f"{name}, line {line}: only its first {MAX_LINE:,} characters are read"
                            )
                    if whole.text.strip():
                        origin = Origin.MEMORY if found.match == 1 else Origin.MODEL
                        codes = warning_codes([found])
                        report(
                            Text(done + 1, whole.text, found.text, origin, found.match, found.score, codes)
                        )
                    results += _by_line(chain, found)
                    done += len(chain)
                yield results
                if progress:
                    progress.update(done, log=done == total)


def _batches(lines: list[Request]) -> Iterator[list[Request]]:
    start = size = 0
    for stop, line in enumerate(lines, 1):
        size += len(line.text)
        if stop - start == _BATCH_LINES or size >= _BATCH_CHARACTERS or stop == len(lines):
            yield lines[start:stop]
            start, size = stop, 0


def _in_chains(
    arriving: Iterable[list[Request]], has_more: Callable[[], bool]
) -> Iterator[list[list[Request]]]:
    """For each arrival, its lines in chains that belong together. The last few wait if more are at hand."""
    held: list[Request] = []
    try:
        for lines in arriving:
            chains, held = _chains(held + lines), []
            while chains and len(held) < NEIGHBOURS and has_more():
                held = chains.pop() + held
            yield chains
    except UserError:
        yield _chains(held)  # The lines before a bad one are still answered.
        raise
    yield _chains(held)


def _chains(lines: list[Request]) -> list[list[Request]]:
    # A word's place in the source could not name another line, so alignments are for single lines.
    options, source = (lines[-1].options, lines[-1].direction.source) if lines else (None, None)
    if not (options and source and options.split) or options.align or lines[-1].target_prefix:
        return [[line] for line in lines]
    chains = [[lines[0]]]
    for line, goes_on in zip(lines[1:], continued_lines([line.text for line in lines], source), strict=False):
        # A line with a tag of its own begins a new text. One without belongs to the text that it continues.
        if goes_on and not line.start and len(chains[-1]) < _MOST_JOINED:
            chains[-1].append(line)
        else:
            chains.append([line])
    return chains


def _as_one(chain: list[Request]) -> Request:
    if len(chain) == 1:
        return chain[0]
    return chain[0]._replace(text=unwrapped("\n".join(line.text for line in chain)))


def _by_line(chain: list[Request], found: Translation) -> list[Translation]:
    """Each line has its share of every alternative, and the scores and warnings of the whole."""
    if len(chain) == 1:
        return [found]
    if found.text == _as_one(chain).text:  # It was left as it is, so it is not wrapped anew.
        return [
            replace(found, text=line.text, alternatives=(Hypothesis(line.text, found.score),))
            for line in chain
        ]
    source, columns = "\n".join(line.text for line in chain), []
    for one in found.alternatives:
        lead = compiled(LEAD).match(one.text)[0]  # The first line must get more than its lead.
        wrapped = lead + wrapped_like(source.removeprefix(lead), one.text.removeprefix(lead))
        columns.append([Hypothesis(line, one.score) for line in wrapped.split("\n")])
    return [replace(found, text=own[0].text, alternatives=own) for own in zip(*columns, strict=True)]
