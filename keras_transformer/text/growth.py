from keras_transformer.training.vocabulary_extension import *  # noqa: F403  # FORWARDER
