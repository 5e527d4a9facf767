"""Training (section 5): schedules, the loss, metrics and the train step."""

import keras_transformer.layers  # noqa: F401  (registers every Keras class of ours)
