"""What an engine is asked, and what it must offer."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from keras_transformer.inference.options import MAX_BEAM_SIZE, SearchOptions
from keras_transformer.inference.results import PairScore, Translation
from keras_transformer.languages.directions import Direction, Directions
from keras_transformer.text.glossary import Glossary
from keras_transformer.text.protection import Rules

if TYPE_CHECKING:
    from keras_transformer.memory.memory import TranslationMemory


class Request(NamedTuple):
    """One text to translate, with its direction chosen and its options checked."""

    text: str
    direction: Direction
    options: SearchOptions = SearchOptions()
    glossary: Glossary = Glossary()
    target_prefix: str = ""
    start: int = 0  # Where `text` begins in the user's string, from which alignments count.
    examples: tuple[tuple[str, str], ...] = ()  # Approved sources and targets that guide the search.
    memory: "TranslationMemory | None" = None  # inference/translating.py consults it, and no engine sees it.


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """What a caller needs of one call. Whatever runs it may use these to stop early, or ignore them."""

    timeout: float | None = None  # The seconds after which the caller no longer wants the result.
    cancellation: Future[None] | None = None  # Any thread cancels this once the result is not wanted.
    background: bool = False  # Whether the call is long, so that others must not queue behind it.
    # A signature has no input for these two, and its outputs hold the most that anyone may ask for.
    n_best: int = MAX_BEAM_SIZE
    align: bool = True


UNHURRIED = RunOptions()


class Engine(Protocol):
    """Whatever runs a model: the CPU engine, a TensorFlow graph, or a connection to a server."""

    @property
    def directions(self) -> Directions: ...

    @property
    def rules(self) -> Rules | None:
        """What the model cannot read or write, if its vocabulary is at hand."""

    def translate(self, requests: Sequence[Request], run: RunOptions = UNHURRIED) -> list[Translation]:
        """Results without warnings, which inference/translating.py adds. All requests sample, or none."""

    def score(
        self, requests: Sequence[Request], targets: Sequence[str], run: RunOptions = UNHURRIED
    ) -> list[PairScore]:
        """How likely the model finds each target. Only a request's text and direction count."""
