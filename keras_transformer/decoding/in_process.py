"""The decoding graph, called from Python."""

from typing import TYPE_CHECKING

from keras_transformer.decoding.frontend import Arrays, Frontend

if TYPE_CHECKING:
    from keras_transformer.decoding.graph import TranslationGraph


class InProcess(Frontend):
    _rows_per_call = 1024  # the more rows the graph sorts by length, the less it pads

    def __init__(self, graph: "TranslationGraph") -> None:
        self._graph = graph

    def _run(self, signature: str, inputs: Arrays) -> Arrays:
        return {name: value.numpy() for name, value in self._graph.signatures[signature](inputs).items()}

    def _run_search(self, inputs: Arrays, n_best: int, align: bool) -> Arrays:
        used = {name: rows for name, rows in inputs.items() if name == "text" or set(rows) - {-1, b""}}
        found = self._graph.search({**used, "n_best": n_best, **({"align": True} if align else {})})
        return {name: value.numpy() for name, value in found.items()}
