"""The layers of "Attention Is All You Need", in `keras.ops`.

Read them in the paper's order: encoder.py and decoder.py, the residual block in blocks.py, attention.py,
feed_forward.py, embedding.py and positions.py. base.py holds what Keras needs of them, and cache.py what
decoding needs. text.py turns strings into ids.

Shapes, here and in the rest of the package:

    B  batch           T  query (target) length    S  key (source) length
    D  d_model         H  heads                    V  vocabulary
    K  beam size       N  hypotheses, B * K

In every mask, true means "real" or "may attend".
"""

from keras_transformer.layers.attention import MultiHeadAttention, ScaledDotProductAttention
from keras_transformer.layers.decoder import Decoder, DecoderLayer
from keras_transformer.layers.dropout import Dropout
from keras_transformer.layers.embedding import TokenEmbedding
from keras_transformer.layers.encoder import Encoder, EncoderLayer
from keras_transformer.layers.feed_forward import FeedForward
from keras_transformer.layers.normalization import LayerNormalization
from keras_transformer.layers.positions import PositionalEncoding
from keras_transformer.layers.text import TextTokenizer

__all__ = [
    "Decoder",
    "DecoderLayer",
    "Dropout",
    "Encoder",
    "EncoderLayer",
    "FeedForward",
    "LayerNormalization",
    "MultiHeadAttention",
    "PositionalEncoding",
    "ScaledDotProductAttention",
    "TextTokenizer",
    "TokenEmbedding",
]
