"""BERT (Devlin et al. 2019): the encoder alone, with its tokenizer and heads.

Beside the shapes of `keras_transformer.layers`: P words to predict in a row, C classes.
"""

import keras_transformer.layers  # noqa: F401  (registers every Keras class of ours)
