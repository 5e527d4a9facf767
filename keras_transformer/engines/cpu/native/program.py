"""A model as the kernels run it. All threads share its one copy of the weights."""

import ctypes
from dataclasses import replace
from typing import Any

import numpy as np

from keras_transformer.engines.architecture import describe, heads_of
from keras_transformer.engines.cpu.native import library
from keras_transformer.engines.cpu.native.builder import Packed, ProgramBuilder, Step, assign_slots
from keras_transformer.engines.cpu.native.layout import Arena
from keras_transformer.engines.cpu.network import WIDE
from keras_transformer.engines.weights import Weights
from keras_transformer.inference.options import MAX_BEAM_SIZE
from keras_transformer.models.config import TransformerConfig

# An output layer of up to so many bytes stays in a core's cache, if the logits beside it are few.
_CACHED_BYTES = 2**20
_MOST_LOGIT_ROWS = 64


class Program:
    """The instructions of the encoder and the decoder, and the limits that their inputs must keep to."""

    def __init__(self, config: TransformerConfig, weights: Weights) -> None:
        packed = Packed()
        encoder, decoder = ProgramBuilder(packed), ProgramBuilder(packed)
        describe(encoder, decoder, config, weights)
        self.config, self._steps = config, [[*encoder.steps, Step("end")], decoder.steps]
        self.source_size, self.target_size = encoder.vocab_size, decoder.vocab_size
        self.most_positions = min(encoder.most_positions, decoder.most_positions)
        self.step_bytes = sum(
            one.fields["matrix"].nbytes for one in decoder.steps if one.operation == "product"
        )
        self._link()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("struct", "_instructions")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickle keeps no alignment, so the arrays are copied."""
        vars(self).update(state)
        arena = Arena()
        values = {id(one): one for steps in self._steps for step in steps for one in step.fields.values()}
        moved = {
            key: arena.padded(one) if isinstance(one, np.ndarray) else one for key, one in values.items()
        }
        self._steps = [
            [
                replace(step, fields={name: moved[id(one)] for name, one in step.fields.items()})
                for step in steps
            ]
            for steps in self._steps
        ]
        self._link()

    def _link(self) -> None:
        """Make the structs, which hold the addresses of the steps' arrays."""
        self.instruction_set = library.chosen_instruction_set()
        self._instructions = encoder, decoder = [_instructions(steps) for steps in self._steps]
        output = self._steps[1][-1].fields["matrix"]
        self.struct = library.Model(
            *map(ctypes.addressof, (encoder, decoder, decoder[-1])),
            slots=1 + max(one.y for one in (*encoder, *decoder)),
            widest=max(step.y.width for steps in self._steps for step in steps if step.y),
            layers=self.config.num_decoder_layers or self.config.num_layers,
            key_value_width=sum(heads_of(self.config).widths[1:]),
            # A wide model's attention waits for memory, and beside int8, rounding to bfloat16 is as nothing.
            cached_bytes=2 if output.dtype == "int8" and self.config.d_model >= WIDE else 4,
            logit_rows=MAX_BEAM_SIZE if output.nbytes <= _CACHED_BYTES else _MOST_LOGIT_ROWS,
        )


def _instructions(steps: list[Step]) -> Any:
    kernels, slots = library.kernels(), assign_slots(steps)
    operations, activations = kernels.OPERATIONS.lower().split(), kernels.ACTIVATIONS.lower().split()

    def instruction(step: Step) -> library.Instruction:
        fields = {"inputs": step.x.width if step.x else 0, "outputs": step.y.width if step.y else 0}
        if step.operation == "embed":
            fields["inputs"] = fields["outputs"]  # It is the number of the matrix's rows.
        fields |= {
            name: one.ctypes.data if isinstance(one, np.ndarray) else one for name, one in step.fields.items()
        }
        return library.Instruction(
            operations.index(step.operation),
            *(slots[value] if value else -1 for value in (step.x, step.y, step.other)),
            activation=activations.index(step.activation),
            **fields,
        )

    return (library.Instruction * len(steps))(*map(instruction, steps))
