"""The comparison of two models, which is in `scores`."""

from keras_transformer.evaluation.scores import Comparison as Comparison
from keras_transformer.evaluation.scores import compare as compare
