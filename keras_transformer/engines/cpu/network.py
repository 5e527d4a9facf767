"""What the CPU engine asks of a network. onnx/ and native/ each have one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

# From this d_model on, a step's time goes to its matrix products, and not to starting operations.
WIDE = 256

Check = Callable[[], None]  # It raises if the work is no longer wanted.
Mix = Callable[[np.ndarray, np.ndarray], None]


class Cache(ABC):
    """The decoder's state for one batch of B sentences, each with K hypotheses. K is 1 at first."""

    @abstractmethod
    def step(self, ids: np.ndarray, mix: Mix | None = None) -> np.ndarray:
        """Each hypothesis's newest id `[B, K]` to the next one's log-probabilities `[B, K, V]`.

        V is in whole blocks. `mix` may change them in place, and also gets the decoder's states `[B, K, D]`.
        """

    @abstractmethod
    def reorder(self, parents: np.ndarray, rows: np.ndarray | None) -> None:
        """Go on with a new beam, and if given only with those `rows`. `parents` counts across rows."""


class Choice(NamedTuple):
    """Each sentence's likeliest continuations."""

    unseen: int  # How many steps came before this one, in the same call.
    endings: np.ndarray  # [B, K]: each hypothesis's log-probability with the end mark.
    best: np.ndarray  # [B, beam]: the continuations' log-probabilities, best first.
    parents: np.ndarray  # They count across rows.
    ids: np.ndarray


class Chooser(Cache):
    """A cache that can also choose a step's best tokens. Removing rows from it costs nothing."""

    @abstractmethod
    def advance(
        self, ids: np.ndarray, so_far: np.ndarray, beam_size: int, forbidden: np.ndarray, most_unseen: int
    ) -> Choice:
        """A step from hypotheses with the log-probabilities `so_far`, to ids that are not `forbidden` `[V]`.

        If no ending is as likely as its sentence's last continuation, it may reorder and take the next step
        too, up to `most_unseen` times.
        """

    @abstractmethod
    def history(self, length: int) -> np.ndarray:
        """The last ids that each hypothesis has read, `[B * K, length]`."""


class Network(Protocol):
    """The model on some number of threads. It adds the sources' end marks."""

    def start(self, sources: list[list[int]], check: Check = ...) -> Cache: ...

    def read(
        self, sources: list[list[int]], targets: list[list[int]], output: str
    ) -> tuple[Sequence[np.ndarray] | np.ndarray, ...]:
        """One pass over whole targets: each one's log-probabilities `[T]`, and one more output.

        That is the decoder's `states` `[T, D]` or `attention` `[T, layers, H, S]`. T and S may be padded.
        """


class CpuModel(Protocol):
    """A model that is ready for one kind of network. It can be pickled."""

    gains_from_threads: bool  # Whether a lone batch is done sooner on several threads.
    has_fixed_threads: bool  # Whether each number of threads would take another copy of the weights.

    def network(self, threads: int) -> Network: ...
