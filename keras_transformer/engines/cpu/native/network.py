"""Running a `Program` on the kernels. They trust every shape and index, so each is checked here."""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain, pairwise

import numpy as np

from keras_transformer.engines.cpu.native import library
from keras_transformer.engines.cpu.native.layout import rounded_up
from keras_transformer.engines.cpu.native.program import Program
from keras_transformer.engines.cpu.network import Check, Choice, Chooser, Mix
from keras_transformer.engines.weights import BLOCK
from keras_transformer.inference.options import MAX_BEAM_SIZE

_ENCODED_TOKENS = 128  # The encoder takes about so many at a time, whose activations stay in a core's cache.
# A step that reads fewer bytes is over before a second thread could help.
_BYTES_WORTH_SHARING = 2**23


class NativeModel:
    """The `CpuModel` for the kernels."""

    has_fixed_threads = False

    def __init__(self, program: Program) -> None:
        self._program, self.gains_from_threads = program, program.step_bytes >= _BYTES_WORTH_SHARING

    def network(self, threads: int) -> "Network":
        return Network(self._program, threads)


class Network:
    """The model, on `threads` threads. It holds no state, so any number of callers may share it."""

    def __init__(self, program: Program, threads: int) -> None:
        self._program, self._threads = program, threads

    def start(self, sources: list[list[int]], check: Check = lambda: None) -> "Cache":
        return Cache(self._program, self._threads, sources, check)

    def read(
        self, sources: list[list[int]], targets: list[list[int]], output: str
    ) -> tuple[Sequence[np.ndarray], ...]:
        return self.start(sources).read(targets, output)


class Cache(Chooser):
    """One batch. It begins with one hypothesis for each sentence, and only one thread may use it."""

    def __init__(self, program: Program, threads: int, sources: list[list[int]], check: Check) -> None:
        self._program, self._kernels, config = program, library.kernels(), program.config
        self._logits = rounded_up(config.output_size, BLOCK)
        self._hypotheses, self._most_hypotheses, self._length = len(sources), len(sources) * MAX_BEAM_SIZE, 0
        self._source_lengths, ids = self._joined(
            [[*one, config.eos_id] for one in sources], program.source_size
        )
        self._batch = self._kernels.start(
            program.struct,
            program.instruction_set,
            threads,
            len(sources),
            np.array(self._source_lengths, "int64"),
            self._most_hypotheses,
        )
        first = tokens = 0
        for end, length in enumerate(self._source_lengths, 1):
            tokens += length
            if tokens >= _ENCODED_TOKENS or end == len(sources):
                check()
                self._kernels.encode(self._batch, first, end, ids)
                first, tokens = end, 0

    def read(self, targets: list[list[int]], output: str) -> tuple[Sequence[np.ndarray], ...]:
        config, size = self._program.config, self._program.target_size
        _require(len(targets) == len(self._source_lengths), "number of targets")
        lengths, wanted = self._joined(targets, size)
        _, ids = self._joined([[config.bos_id, *one[:-1]] for one in targets], size)
        log_probs, longest = np.empty(len(ids), "float32"), max(self._source_lengths)
        if output == "attention":
            other = np.zeros((len(ids), self._program.struct.layers, config.num_heads, longest), "float32")
        else:
            other = np.empty((len(ids), config.d_model), "float32")
        outputs = (None, other) if output == "attention" else (other, None)
        self._kernels.read(self._batch, np.array(lengths, "int64"), ids, wanted, log_probs, *outputs, longest)
        spans = [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]
        return [log_probs[span] for span in spans], [other[span] for span in spans]

    def step(self, ids: np.ndarray, mix: Mix | None = None) -> np.ndarray:
        log_probs = np.empty((*ids.shape, self._logits), "float32")
        states = np.empty((*ids.shape, self._program.config.d_model), "float32") if mix else None
        self._kernels.step(self._batch, self._newest(ids), log_probs, states)
        self._length += 1
        if mix and states is not None:
            mix(log_probs, states)
        return log_probs

    def advance(
        self, ids: np.ndarray, so_far: np.ndarray, beam_size: int, forbidden: np.ndarray, most_unseen: int
    ) -> Choice:
        (batch, width), newest = ids.shape, self._newest(ids)
        _require(
            so_far.shape == ids.shape and width <= MAX_BEAM_SIZE and 0 < beam_size <= MAX_BEAM_SIZE, "beam"
        )
        _require(forbidden.shape == (self._logits,) and forbidden.dtype == bool, "list of forbidden ids")
        room = self._program.most_positions - self._length - 1
        endings, best = np.empty(ids.shape, "float32"), np.empty((batch, beam_size), "float32")
        parents, chosen = np.empty(best.shape, "int64"), np.empty(best.shape, "int64")
        unseen = self._kernels.advance(
            self._batch,
            newest,
            max(0, min(most_unseen, room)) if width == beam_size else 0,
            width,
            beam_size,
            self._program.config.eos_id,
            forbidden,
            so_far.astype("float32", order="C"),  # The kernels write to it.
            endings,
            best,
            parents,
            chosen,
        )
        self._length += 1 + unseen
        return Choice(unseen, endings, best, parents, chosen)

    def history(self, length: int) -> np.ndarray:
        _require(0 <= length <= self._length, "length")
        ids = np.empty((self._hypotheses, length), "int64")
        self._kernels.history(self._batch, ids, length)
        return ids

    def reorder(self, parents: np.ndarray, rows: np.ndarray | None) -> None:
        kept = np.ascontiguousarray(parents if rows is None else parents[rows], "int64")
        _require(0 < kept.size <= self._most_hypotheses, "number of hypotheses")
        _require(_largest(kept.view("uint64"), None) < self._hypotheses, "parent")  # A negative one is huge.
        self._kernels.reorder(self._batch, kept, kept.size)
        self._hypotheses = kept.size

    def _newest(self, ids: np.ndarray) -> np.ndarray:
        _require(ids.size == self._hypotheses, "number of hypotheses")
        _require(self._length < self._program.most_positions, "length")
        # Where constraints leave too few tokens, an impossible hypothesis may hold an id past the vocabulary.
        return np.minimum(ids.astype("uint64", order="C"), self._program.target_size - 1)

    def _joined(self, rows: list[list[int]], vocab_size: int) -> tuple[list[int], np.ndarray]:
        """The rows' lengths, and their ids end to end."""
        lengths, ids = list(map(len, rows)), list(chain.from_iterable(rows))
        _require(min(lengths) > 0 and max(lengths) <= self._program.most_positions, "length")
        _require(min(ids) >= 0 and max(ids) < vocab_size, "id")
        return lengths, np.array(ids, "int64")


_largest: Callable[..., int] = np.maximum.reduce  # It is quicker to call than an array's `max`.


def _require(fits: bool, what: str) -> None:
    if not fits:
        raise ValueError(f"The {what} does not fit the model or the batch.")
