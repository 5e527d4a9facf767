from keras_transformer.training.run import *  # noqa: F403  # FORWARDER
