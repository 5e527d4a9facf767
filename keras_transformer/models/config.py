"""The Transformer's sizes and options, under the paper's names."""

import dataclasses
from typing import Any

from keras_transformer.checks import check_choice, check_flag, check_names, check_rate, check_size
from keras_transformer.errors import UserError
from keras_transformer.hyperparameters import (
    POSITION_KINDS,
    LayerOptions,
    check_buckets,
    rotation,
    sinusoids_of,
    without_default_base,
)

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {"num_layers": 3, "d_model": 128, "d_ff": 512, "num_heads": 4, "norm": "pre"},
    "small": {"num_layers": 4, "d_model": 256, "d_ff": 1024, "num_heads": 4, "norm": "pre", "dropout": 0.3},
    "base": {},
    "big": {"d_model": 1024, "d_ff": 4096, "num_heads": 16, "dropout": 0.3},
}
# A shallow decoder is fast, because it runs once a subword and the encoder only once (Kasai et al. 2021).
PRESETS["student"] = {**PRESETS["tiny"], "num_layers": 6, "num_decoder_layers": 2}
VOCAB_SIZES = {"tiny": 4000, "small": 8000, "base": 37000, "big": 37000, "student": 4000}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig(LayerOptions):
    """The fields of `LayerOptions`, and those below. The defaults are the paper's base model."""

    vocab_size: int = 37000
    target_vocab_size: int | None = None  # if given, the target has a vocabulary and an embedding of its own
    num_layers: int = 6
    num_decoder_layers: int | None = None  # num_layers if not given
    d_model: int = 512
    label_smoothing: float = 0.1
    positions: str = "sinusoidal"  # a kind of `PositionalEncoding`, "relative", "rotary" or "absent"
    max_positions: int = 512  # how many are learned; sinusoids have no limit
    relative_buckets: int = 32
    max_distance: int = 128  # from here on, all relative positions share a bucket
    output_bias: bool = False
    tie_embeddings: bool = True  # whether the output layer shares the decoder's embedding matrix
    scale_embeddings: bool = True  # whether embeddings are multiplied by sqrt(d_model)
    embedding_norm: bool = False  # whether the sum of embeddings and positions is normalised, as in BART
    pad_id: int = 0
    bos_id: int = 2  # the decoder's first input
    eos_id: int = 3  # ends every source and target

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("vocab_size", "num_layers", "d_model", "max_positions"):
            check_size(name, getattr(self, name))
        for name in ("target_vocab_size", "num_decoder_layers"):
            if getattr(self, name) is not None:
                check_size(name, getattr(self, name))
        check_rate("label_smoothing", self.label_smoothing)
        check_choice("positions", self.positions, (*POSITION_KINDS, "relative", "rotary", "absent"))
        if self.positions == "rotary":
            rotation(self.head_widths(self.d_model)[0])  # raises for an odd width
        if self.positions == "fairseq":
            sinusoids_of(self.positions, self.d_model)  # raises for an odd width
        check_buckets(self.relative_buckets, self.max_distance)
        for name in ("output_bias", "tie_embeddings", "scale_embeddings", "embedding_norm"):
            check_flag(name, getattr(self, name))
        for name in ("pad_id", "bos_id", "eos_id"):
            check_size(name, getattr(self, name), smallest=0)
            if getattr(self, name) >= min(self.vocab_size, self.output_size):
                raise UserError(f"{name} is {getattr(self, name)}, outside the vocabulary.")
        if self.pad_id == self.eos_id:
            raise UserError(f"pad_id and eos_id are both {self.pad_id}; they must differ.")

    @classmethod
    def preset(cls, name: str, **overrides: Any) -> "TransformerConfig":
        """`tiny`, `small`, `student`, or the paper's `base` or `big`, with any field overridden."""
        check_choice("preset", name, PRESETS)
        check_names(overrides, [field.name for field in dataclasses.fields(cls)], "model setting")
        return cls(**{"vocab_size": VOCAB_SIZES[name], **PRESETS[name], **overrides})

    def as_record(self) -> dict[str, Any]:
        """The fields as they are stored."""
        return without_default_base(dataclasses.asdict(self))

    @property
    def output_size(self) -> int:
        """V, the size of the vocabulary that the logits cover."""
        return self.target_vocab_size or self.vocab_size

    @property
    def position_limit(self) -> int | None:
        """The longest sequence that the model can take, if there is one."""
        return self.max_positions if self.positions == "learned" else None

    @property
    def masks_pad(self) -> bool:
        """Whether the engines leave padding out of the softmax. Only OPUS-MT has these options.

        Marian has no padding token, so its row in a checkpoint is untrained and often has the largest logit.
        """
        return self.positions == "sines_then_cosines" and self.output_bias and self.pad_id == self.bos_id

    def most_pieces(self, limit: int) -> int:
        """`limit`, or less if the learned positions cannot hold that many subwords and a special token."""
        return limit if self.position_limit is None else min(limit, self.position_limit - 1)
