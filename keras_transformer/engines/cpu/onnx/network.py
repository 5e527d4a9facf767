"""The two graphs in ONNX Runtime's sessions, and the key/value cache that passes between steps."""

from collections.abc import Callable

import numpy as np
import onnxruntime

from keras_transformer.artifacts import Arrays
from keras_transformer.engines.cpu import network as interface
from keras_transformer.engines.cpu.network import WIDE, Check, Mix
from keras_transformer.engines.cpu.onnx.graph import Graph, Graphs
from keras_transformer.inference.options import IMPOSSIBLE, MAX_BEAM_SIZE
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.tensor_file import Deferred

_PRUNE_AFTER = 32  # A row of the cache is pruned once it has this many new entries.


class OnnxModel:
    """The `CpuModel` for ONNX Runtime. Sessions copy their weights, so it keeps only a way to get those."""

    has_fixed_threads = True

    def __init__(self, config: TransformerConfig, graphs: Callable[[], Graphs]) -> None:
        self._config, self._graphs, self.gains_from_threads = config, graphs, config.d_model >= WIDE

    def network(self, threads: int) -> "Network":
        return Network(self._graphs, self._config, threads)


class _Session:
    """One graph, ready to run. Any number of threads may call it at once."""

    def __init__(self, graph: Graph, threads: int, tables: dict[str, onnxruntime.OrtValue]) -> None:
        """Sessions that have the same `tables` share those."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        options.enable_mem_pattern = False  # It plans for shapes that recur, and ours change at every step.
        # By default an idle thread spins for so long that it takes a core from the other graph's threads.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "500")
        weights = {name: tables.get(name) or _as_value(one) for name, one in graph.weights.items()}
        # The session copies these and repacks the matrices, so they need not outlive this call.
        options.add_external_initializers(list(weights), list(weights.values()))
        for name in weights:
            if name.endswith("embedding.table"):  # It reads these in place.
                options.add_initializer(name, tables.setdefault(name, weights[name]))
        self._tables = tables
        self._session = onnxruntime.InferenceSession(graph.model, options, ["CPUExecutionProvider"])
        self.inputs = [one.name for one in self._session.get_inputs()]
        self.outputs = [one.name for one in self._session.get_outputs()]
        self.run = self._session.run


def _as_value(array: np.ndarray | Deferred) -> onnxruntime.OrtValue:
    return onnxruntime.OrtValue.ortvalue_from_numpy(np.asarray(array))


class Network:
    """The model, on `threads` threads."""

    def __init__(self, graphs: Callable[[], Graphs], config: TransformerConfig, threads: int) -> None:
        self.config = config
        tables: dict[str, onnxruntime.OrtValue] = {}
        waiting = list(graphs())  # Each graph's arrays are freed as soon as its session has them.
        self.decoder = _Session(waiting.pop(), threads, tables)
        self.encoder = _Session(waiting.pop(), threads, tables)
        self.past = [name for name in self.decoder.inputs if name.startswith("past_")]
        self.present = [name.replace("past_", "present_") for name in self.past]
        self.queries = [f"queries_{index}" for index in range(len(self.past) // 2)]

    def start(self, sources: list[list[int]], check: Check = lambda: None) -> "Cache":
        return Cache(self, sources)

    def encode(self, sources: list[list[int]]) -> tuple[Arrays, np.ndarray]:
        """The memory's keys and values by their names, and its mask `[B, 1, 1, S]`. Adds the end marks."""
        ids, real = padded([[*ids, self.config.eos_id] for ids in sources], self.config.pad_id)
        mask, positions = _as_mask(real)[:, None, None], np.arange(ids.shape[1])
        inputs = {"ids": ids, "positions": positions, "mask": mask.repeat(ids.shape[1], axis=2)}
        if "key_positions" in self.encoder.inputs:
            inputs["key_positions"] = np.tile(positions, (len(ids), 1))
        return dict(zip(self.encoder.outputs, self.encoder.run(None, inputs), strict=True)), mask

    def read(self, sources: list[list[int]], targets: list[list[int]], output: str) -> tuple[np.ndarray, ...]:
        cache, config = Cache(self, sources), self.config
        wanted, _ = padded(targets, config.pad_id)
        ids = np.pad(wanted[:, :-1], ((0, 0), (1, 0)), constant_values=config.bos_id)
        causal = _as_mask(np.tri(ids.shape[1], dtype=bool))
        mask = np.tile(causal, (len(ids), 1, 1))
        names = self.queries if output == "attention" else [output]
        log_probs, *others = cache.run(ids, np.arange(ids.shape[1]), mask, wanted, ["log_probs", *names])
        other = cache.attention(others) if output == "attention" else others[0]
        return np.take_along_axis(log_probs, wanted[:, :, None], axis=2)[:, :, 0], other


class Cache(interface.Cache):
    """As in layers/cache.py, a sentence's hypotheses share one row."""

    def __init__(self, network: Network, sources: list[list[int]]) -> None:
        self._network, self._length, self._new_entries = network, 0, 0
        self._memory, self._memory_mask = network.encode(sources)
        # Each layer's past starts as its memory's shape with no entries.
        self._past = [np.ascontiguousarray(part[:, :, :0]) for part in self._memory.values()]
        self._ancestor_mask = np.zeros((len(sources), 1, 0), "float32")  # [B, K, entries]
        self._positions = np.zeros((len(sources), 0), "int64")  # Each entry's position.
        self._takes = set(network.decoder.inputs)

    def step(self, ids: np.ndarray, mix: Mix | None = None) -> np.ndarray:
        (batch, beam_size), entries = ids.shape, self._ancestor_mask.shape[2]
        mask = np.empty((batch, beam_size, entries + beam_size), "float32")
        mask[:, :, :entries], mask[:, :, entries:] = self._ancestor_mask, _ITSELF[:beam_size, :beam_size]
        # Where constraints leave too few tokens, an impossible hypothesis may hold an id past the vocabulary.
        ids = np.minimum(ids, self._network.config.output_size - 1)
        positions, outputs = (
            np.array([self._length] * beam_size),
            ["log_probs", "states", *self._network.present],
        )
        log_probs, states, *self._past = self.run(ids, positions, mask, self._network.config.eos_id, outputs)
        if mix:
            mix(log_probs, states)
        self._ancestor_mask, self._length = mask, self._length + 1
        self._new_entries += beam_size - 1
        return log_probs

    def run(
        self,
        ids: np.ndarray,
        positions: np.ndarray,
        mask: np.ndarray,
        wanted: np.ndarray | int,
        outputs: list[str],
    ) -> list[np.ndarray]:
        """The decoder's graph on ids `[B, Q]`. Even under a shortlist, the `wanted` ids get exact logits."""
        if self._memory_mask.shape[2] != ids.shape[1]:
            self._memory_mask = self._memory_mask[:, :, :1].repeat(ids.shape[1], axis=2)
        inputs = dict(zip(self._network.past, self._past, strict=True), **self._memory)
        inputs.update(ids=ids, positions=positions, mask=mask[:, None], memory_mask=self._memory_mask)
        if "key_positions" in self._takes:
            self._positions = np.concatenate([self._positions, positions[None].repeat(len(ids), 0)], axis=1)
            inputs["key_positions"] = self._positions
        if "wanted" in self._takes:
            inputs["wanted"] = np.full(ids.shape, wanted)
        return self._network.decoder.run(outputs, inputs)

    def attention(self, queries: list[np.ndarray]) -> np.ndarray:
        """Equation 1's weights `[B, Q, layers, H, S]`, from each layer's queries `[B, Q, H * d_k]`."""
        heads, scores = self._network.config.num_heads, []
        for index, own in enumerate(queries):
            keys = self._memory[f"memory_keys_{index}"]
            keys = keys.repeat(heads // keys.shape[1], axis=1)
            own = own.reshape(*own.shape[:2], heads, -1).swapaxes(1, 2)
            scores.append(own @ keys.swapaxes(2, 3) * keys.shape[3] ** -0.5 + self._memory_mask)
        stacked = np.stack(scores, axis=1)
        weights = np.exp(stacked - stacked.max(axis=-1, keepdims=True))
        return (weights / weights.sum(axis=-1, keepdims=True)).transpose(0, 3, 1, 2, 4)

    def reorder(self, parents: np.ndarray, rows: np.ndarray | None) -> None:
        self._ancestor_mask = self._ancestor_mask.reshape(-1, self._ancestor_mask.shape[2])[parents]
        if rows is not None:
            self._memory = {name: part[rows] for name, part in self._memory.items()}
            self._memory_mask = self._memory_mask[rows]
        if rows is not None or self._new_entries >= _PRUNE_AFTER:
            self._prune(np.arange(len(parents)) if rows is None else rows)

    def _prune(self, rows: np.ndarray) -> None:
        """Keep only `rows`, and in those the entries that a live hypothesis descends from: about one in K."""
        mask = self._ancestor_mask[rows]
        dead = mask.max(axis=1) < 0
        kept = np.argsort(dead, axis=1, kind="stable")[:, : (~dead).sum(axis=1).max()]
        self._ancestor_mask, self._new_entries = np.take_along_axis(mask, kept[:, None], axis=2), 0
        if "key_positions" in self._takes:
            self._positions = self._positions[rows[:, None], kept]
        _, heads, entries, _ = self._past[0].shape
        vectors = (rows[:, None, None] * heads + np.arange(heads)[:, None]) * entries + kept[:, None]
        self._past = [part.reshape(-1, part.shape[3]).take(vectors, axis=0) for part in self._past]


def padded(rows: list[list[int]], filler: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows as one array, and which of its elements are real."""
    lengths = np.array([len(row) for row in rows])
    real = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(real.shape, filler)
    ids[real] = [one for row in rows for one in row]
    return ids, real


def _as_mask(allowed: np.ndarray) -> np.ndarray:
    return np.where(allowed, np.float32(0), np.float32(IMPOSSIBLE))


# Among a step's new entries, each hypothesis attends only to its own.
_ITSELF = _as_mask(np.eye(MAX_BEAM_SIZE, dtype=bool))
