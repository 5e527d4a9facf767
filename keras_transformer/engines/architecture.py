"""The Transformer as inference runs it, written once over a `Builder`: the encoder, and a decoder step.

Beside the usual shapes, a step has Q queries in each row, and E entries in its cache, the new ones included.
Masks here are added to the scores: 0 lets a query attend, and -1e9 does not. Exports hold these graphs, so
their inputs and outputs are part of a stored format.
"""

from typing import Any, Protocol, TypeAlias

import numpy as np

from keras_transformer.artifacts import Arrays
from keras_transformer.engines.shortlist import Estimate, fit_estimate
from keras_transformer.errors import UserError
from keras_transformer.hyperparameters import distance_buckets, inner_width, rotation, sinusoid_table
from keras_transformer.inference.options import IMPOSSIBLE, MAX_OUTPUT_PIECES
from keras_transformer.models.config import TransformerConfig

Value: TypeAlias = str  # The name of a tensor in a graph.

BLOCK = 64  # The decoder's vocabulary is rounded up to a multiple of this, so that a search can rank blocks.
_SPARE = -1e4  # The logit of the columns that the rounding adds.
_SHORTLIST = 24


class Builder(Protocol):
    """Collects one graph's operations, which go by their names in ONNX and ONNX Runtime."""

    quantized: bool

    def input(self, name: str, dtype: str, *shape: int | str) -> Value: ...
    def output(self, name: str, value: Value, *shape: int | str) -> None: ...
    def weight(self, name: str, array: np.ndarray) -> Value: ...
    def op(self, kind: str, *inputs: Any, **attributes: Any) -> Value: ...
    def ops(self, kind: str, count: int, *inputs: Any, **attributes: Any) -> list[Value]: ...
    def product(self, name: str, x: Value, kernel: np.ndarray, bias: Any, signed: bool = True) -> Value: ...
    def rows(self, name: str, table: np.ndarray, ids: Value) -> Value: ...
    def activate(self, name: str, x: Value, width: int) -> Value: ...


def describe(
    encoder: Builder, decoder: Builder, config: TransformerConfig, weights: Arrays, states: np.ndarray | None
) -> None:
    """With `states`, typical outputs of the decoder `[n, D]`, only a shortlist of the logits is exact."""
    source = _Weights(weights)
    _Writer(encoder, config, source).encoder()
    _Writer(decoder, config, source).decoder(states)
    source.check_all_used()


class _Weights:
    """Hands out a model's weights by name, and makes sure that they are those which its config calls for."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays, self._unused = arrays, set(arrays)

    def get(self, name: str, *shape: int) -> np.ndarray:
        if name not in self._arrays or self._arrays[name].shape != shape:
            raise UserError(f"The weights do not fit the model: it needs {name} of shape {shape}.")
        self._unused.discard(name)
        return self._arrays[name].astype("float32", copy=False)

    def check_all_used(self) -> None:
        if self._unused:
            raise UserError(f"The weights do not fit the model: it has no {min(self._unused)}.")


class _Writer:
    """Follows layers/ and models/transformer.py. Each `name` is a layer's path among the model's weights.

    A small model's step is mostly the cost of starting its operators, so their number matters. A large one's
    products and attention wait for memory.
    """

    def __init__(self, graph: Builder, config: TransformerConfig, weights: _Weights) -> None:
        self._graph, self._op, self._config, self._weights = graph, graph.op, config, weights
        self._d_model, self._heads = config.d_model, config.num_heads
        self._groups = (
            config.num_key_value_heads or config.num_heads
        )  # G counts the heads of keys and values.
        self._rotation: list[Value] = []  # Under rotary positions, the queries' cosines and signed sines.
        self._d_k, self._d_v = config.head_widths(config.d_model)
        self._decoder_layers = range(config.num_decoder_layers or config.num_layers)

    def encoder(self) -> None:
        """Source ids to the memory's keys and values, for each layer of the decoder."""
        graph = self._graph
        x, mask = self._inputs("encoder", "embedding", self._config.vocab_size, "source")
        for index in range(self._config.num_layers):
            x, _ = self._self_attention(f"encoder.layers.{index}.self_attention", x, mask, past=[])
            x = self._feed_forward(f"encoder.layers.{index}.feed_forward", x)
        memory = self._final_norm("encoder", x)
        for index in self._decoder_layers:
            name = f"decoder.layers.{index}.cross_attention"
            widths = {"key": self._d_k, "value": self._d_v}
            for (part, width), projected in zip(
                widths.items(), self._project(name, memory, widths), strict=True
            ):
                heads = self._split_heads(projected, width)
                graph.output(f"memory_{part}s_{index}", heads, "B", self._groups, "Q", width)

    def decoder(self, states: np.ndarray | None) -> None:
        """Ids and the cache to log-probabilities and the next cache."""
        graph, config = self._graph, self._config
        embedding = "target_embedding" if config.target_vocab_size else "embedding"
        x, mask = self._inputs("decoder", embedding, config.output_size, "target")
        memory_mask = graph.input("memory_mask", "float32", "B", 1, "Q", "S")
        widths = {"keys": self._d_k, "values": self._d_v}
        for index in self._decoder_layers:
            past, memory = (
                [
                    graph.input(f"{kind}_{part}_{index}", "float32", "B", self._groups, length, width)
                    for part, width in widths.items()
                ]
                for kind, length in (("past", "P"), ("memory", "S"))
            )
            x, present = self._self_attention(f"decoder.layers.{index}.self_attention", x, mask, past)
            for (part, width), value in zip(widths.items(), present, strict=True):
                graph.output(f"present_{part}_{index}", value, "B", self._groups, "E", width)
            x = self._cross_attention(index, x, memory, memory_mask)
            x = self._feed_forward(f"decoder.layers.{index}.feed_forward", x)
        x = self._final_norm("decoder", x)
        graph.output("states", x, "B", "Q", self._d_model)
        logits = self._logits(f"{embedding if config.tie_embeddings else 'output_layer'}.table", x, states)
        graph.output("log_probs", self._op("LogSoftmax", logits), "B", "Q", "V")

    def _inputs(self, stack: str, embedding: str, size: int, side: str) -> tuple[Value, Value]:
        """The embedded ids with their positions, and the mask of the stack's self-attention."""
        graph, op, config = self._graph, self._op, self._config
        ids, positions = graph.input("ids", "int64", "B", "Q"), graph.input("positions", "int64", "Q")
        mask = graph.input("mask", "float32", "B", 1, "Q", "E")
        table = self._weights.get(f"{embedding}.table", size, self._d_model)
        x = graph.rows(f"{embedding}.table", table, ids)
        if config.scale_embeddings:
            x = op("Mul", x, self._d_model**0.5)
        if (encodings := self._encodings(f"{side}_positions")) is not None:
            name = f"{side}_positions.table" if config.positions == "learned" else "sinusoids"
            x = op("Add", x, op("Gather", graph.weight(name, encodings), positions))
        if config.embedding_norm:
            x = self._norm(f"{side}_norm", x)
        if config.positions == "rotary":
            rates, _, signs = rotation(self._d_k)
            angles = np.arange(MAX_OUTPUT_PIECES + 1, dtype="float32")[:, None, None] * rates
            tables = {"rotary.cosines": np.cos(angles), "rotary.sines": np.sin(angles) * signs}
            self._rotation = [op("Gather", graph.weight(*table), positions) for table in tables.items()]
        if (biases := self._biases(stack)) is not None:
            reach = len(biases) // 2
            keys = op("Unsqueeze", graph.input("key_positions", "int64", "B", "E"), [1])
            offsets = op("Clip", op("Sub", keys, op("Unsqueeze", positions, [1])), -reach, reach)
            picked = op("Gather", graph.weight(f"{stack}.biases", biases), op("Add", offsets, reach))
            mask = op("Add", mask, op("Transpose", picked, perm=[0, 3, 1, 2]))
        return x, mask

    def _encodings(self, name: str) -> np.ndarray | None:
        """The encoding of every position that a source or a translation can have."""
        kind = self._config.positions
        if kind == "learned":
            return self._weights.get(f"{name}.table", self._config.max_positions, self._d_model)
        if kind in ("relative", "rotary", "absent"):
            return None
        return sinusoid_table(kind, self._d_model, MAX_OUTPUT_PIECES + 1)

    def _biases(self, stack: str) -> np.ndarray | None:
        """What T5's positions and a window add to a score, `[offsets, H or 1]`, by the key's offset."""
        config, relative = self._config, self._config.positions == "relative"
        if not relative and config.window is None:
            return None
        reach = MAX_OUTPUT_PIECES
        offsets, biases = np.arange(-reach, reach + 1), np.zeros((2 * reach + 1, 1), "float32")
        if relative:
            table = self._weights.get(f"{stack}.relative_bias.table", config.relative_buckets, self._heads)
            far = config.max_distance
            buckets = distance_buckets(config.relative_buckets, far, causal=stack == "decoder")
            biases = table[buckets[np.clip(offsets, -far, far) + far]]
        biases[np.abs(offsets) > (config.window or reach)] = IMPOSSIBLE
        return biases

    def _self_attention(
        self, name: str, x: Value, mask: Value, past: list[Value]
    ) -> tuple[Value, list[Value]]:
        """The sub-layer's output and, if there is a `past`, all keys and values."""
        widths = {"query": self._d_k, "key": self._d_k, "value": self._d_v}
        projected = self._project(name, self._branch(name, x), widths)
        if self._rotation:
            projected[:2] = map(self._rotate, projected[:2])
        heads, *present = self._graph.ops(
            "Attention",
            1 + len(past),
            *projected,
            mask,
            *past,
            q_num_heads=self._heads,
            kv_num_heads=self._groups,
        )
        return self._residual(name, x, self._attention_output(name, heads)), present

    def _rotate(self, x: Value) -> Value:
        """`rotate` of layers/positions.py, on `[B, Q, heads * d_k]`."""
        op, (cosines, sines) = self._op, self._rotation
        x = op("Reshape", x, [0, 0, -1, self._d_k])
        partners = op("Gather", x, rotation(self._d_k)[1].astype("int64"), axis=3)
        return op("Reshape", op("Add", op("Mul", x, cosines), op("Mul", partners, sines)), [0, 0, -1])

    def _cross_attention(self, index: int, x: Value, memory: list[Value], mask: Value) -> Value:
        op, name = self._op, f"decoder.layers.{index}.cross_attention"
        (queries,) = self._project(name, self._branch(name, x), {"query": self._d_k})
        # Whoever aligns words computes the weights from these, so that no step pays for that.
        self._graph.output(f"queries_{index}", queries, "B", "Q", self._heads * self._d_k)
        grouped = self._groups < self._heads

        def by(heads: int, x: Value) -> Value:
            """A group's heads as one, with all their queries, or back again."""
            return op("Reshape", x, [0, heads, -1, 0]) if grouped else x

        # One operator for all of equation 1 is quicker, but it needs equal heads.
        if grouped or self._d_k != self._d_v:
            queries = by(self._groups, self._split_heads(queries, self._d_k))
            scores = op("FusedMatMul", queries, memory[0], transB=1, alpha=self._d_k**-0.5)
            weights = op("Softmax", op("Add", by(self._heads, scores), mask))
            heads = by(self._heads, op("MatMul", by(self._groups, weights), memory[1]))
            heads = op("Transpose", heads, perm=[0, 2, 1, 3])
            heads = op("Reshape", heads, [0, 0, self._heads * self._d_v])
        else:
            heads = op("MultiHeadAttention", queries, *memory, "", "", mask, num_heads=self._heads)
        return self._residual(name, x, self._attention_output(name, heads))

    def _project(self, name: str, x: Value, widths: dict[str, int]) -> list[Value]:
        """Some of an attention layer's queries, keys and values, from one product."""
        sizes = [width * (self._heads if part == "query" else self._groups) for part, width in widths.items()]
        parts = [
            self._kernel(f"{name}.{part}_dense", self._d_model, size)
            for part, size in zip(widths, sizes, strict=True)
        ]
        if len(parts) == 1:
            return [self._graph.product(f"{name}.query", x, *parts[0])]
        kernels, biases = zip(*parts, strict=True)
        bias = np.concatenate(biases) if self._config.use_bias else None
        joined = self._graph.product(f"{name}.{'_'.join(widths)}", x, np.concatenate(kernels, axis=1), bias)
        return self._graph.ops("Split", len(sizes), joined, sizes, axis=2)

    def _split_heads(self, x: Value, width: int) -> Value:
        return self._op("Transpose", self._op("Reshape", x, [0, 0, -1, width]), perm=[0, 2, 1, 3])

    def _attention_output(self, name: str, heads: Value) -> Value:
        return self._dense(f"{name}.output_dense", heads, self._heads * self._d_v, self._d_model)

    def _feed_forward(self, name: str, x: Value) -> Value:
        config, branch = self._config, self._branch(name, x)
        width = inner_width(config.d_ff, config.activation)
        inner = self._dense(f"{name}.inner", branch, self._d_model, config.d_ff)
        hidden = self._graph.activate(config.activation, inner, config.d_ff)
        if config.gated:
            hidden = self._op("Mul", hidden, self._dense(f"{name}.gate", branch, self._d_model, width))
        signed = config.gated or config.activation != "relu"
        outer = self._dense(f"{name}.outer", hidden, width, self._d_model, signed)
        return self._residual(name, x, outer)

    def _dense(self, name: str, x: Value, inputs: int, outputs: int, signed: bool = True) -> Value:
        return self._graph.product(name, x, *self._kernel(name, inputs, outputs), signed)

    def _kernel(self, name: str, inputs: int, outputs: int) -> tuple[np.ndarray, np.ndarray | None]:
        bias = self._weights.get(f"{name}.bias", outputs) if self._config.use_bias else None
        return self._weights.get(f"{name}.kernel", inputs, outputs), bias

    def _branch(self, name: str, x: Value) -> Value:
        return self._norm(f"{name}_residual.norm", x) if self._config.norm == "pre" else x

    def _residual(self, name: str, x: Value, update: Value) -> Value:
        x = self._op("Add", x, update)
        return self._norm(f"{name}_residual.norm", x) if self._config.norm == "post" else x

    def _final_norm(self, stack: str, x: Value) -> Value:
        return self._norm(f"{stack}.final_norm", x) if self._config.norm == "pre" else x

    def _norm(self, name: str, x: Value) -> Value:
        rms = self._config.rms_norm
        names = [f"{name}.gamma"] if rms else [f"{name}.gamma", f"{name}.beta"]
        weights = [self._graph.weight(one, self._weights.get(one, self._d_model)) for one in names]
        kind = "RMSNormalization" if rms else "LayerNormalization"
        return self._op(kind, x, *weights, epsilon=float(self._config.norm_epsilon))

    def _logits(self, name: str, x: Value, states: np.ndarray | None) -> Value:
        """The output layer, whose table has that name."""
        config = self._config
        table = self._weights.get(name, config.output_size, self._d_model)
        bias = self._weights.get("output_bias", len(table)) if config.output_bias else None
        if bias is not None and config.masks_pad:
            bias = np.where(np.arange(len(bias)) == config.pad_id, _SPARE, bias)
        if states is not None:
            estimate = fit_estimate(table, np.zeros(len(table), "float32") if bias is None else bias, states)
            return self._shortlisted(name, x, table, bias, estimate)
        if self._graph.quantized:
            # This shifts all logits alike, so probabilities stay, and smaller numbers lose less to rounding.
            return self._in_whole_blocks(x, table - table.mean(axis=0), bias)
        if bias is None and not len(table) % BLOCK:
            # The table is used as it is stored, since a transposed copy would delay the start.
            return self._op("FusedMatMul", x, self._graph.weight(name, table), transB=1)
        return self._in_whole_blocks(x, table, bias)

    def _in_whole_blocks(self, x: Value, table: np.ndarray, bias: np.ndarray | None) -> Value:
        if spare := -len(table) % BLOCK:
            bias = np.zeros(len(table), "float32") if bias is None else bias
            table, bias = (
                np.pad(table, ((0, spare), (0, 0))),
                np.pad(bias, (0, spare), constant_values=_SPARE),
            )
        return self._graph.product("output", x, table.T, bias)

    def _shortlisted(
        self, name: str, x: Value, table: np.ndarray, bias: np.ndarray | None, estimate: Estimate
    ) -> Value:
        """Estimated logits, in which the best are exact, and so is that of the id in the input `wanted`."""
        graph, op = self._graph, self._op
        # Spread the size of each dimension over both factors, so that neither loses much in int8.
        spread = np.sqrt(estimate.up.std(axis=0) + 1e-12)
        low_rank = op("MatMul", x, graph.weight("output.down", estimate.down * spread))
        estimates = self._in_whole_blocks(low_rank, estimate.up / spread, estimate.bias)

        wanted = op("Unsqueeze", graph.input("wanted", "int64", "B", "Q"), [2])
        ids = op("Concat", self._best_ids(estimates, -(-len(table) // BLOCK)), wanted, axis=2)
        exact = op("Squeeze", op("MatMul", graph.rows(name, table, ids), op("Unsqueeze", x, [3])), [3])
        exact = op("Sub", exact, op("MatMul", x, graph.weight("output.shift", estimate.shift[:, None])))
        if bias is not None:
            exact = op("Add", exact, op("Gather", graph.weight("output_bias", bias), ids))
        return op("ScatterElements", estimates, ids, exact, axis=2)

    def _best_ids(self, logits: Value, blocks: int) -> Value:
        """The ids `[B, Q, shortlist]` of the largest logits, found as in search.py's `likeliest`."""
        op, ranked = self._op, self._graph.ops
        maxima = op("ReduceMax", op("Reshape", logits, [0, 0, BLOCK, blocks]), [2], keepdims=0)
        chosen = ranked("TopK", 2, maxima, [min(_SHORTLIST, blocks)], sorted=0)[1]
        members = op(
            "Reshape", op("Add", op("Unsqueeze", chosen, [3]), blocks * np.arange(BLOCK)), [0, 0, -1]
        )
        best = ranked("TopK", 2, op("GatherElements", logits, members, axis=2), [_SHORTLIST], sorted=0)[1]
        return op("GatherElements", members, best, axis=2)
