"""BERT (Devlin et al. 2019): the encoder alone, with its tokenizer and heads.

Beside the shapes of `keras_transformer.layers`: P words to predict in a row, C classes.
"""
