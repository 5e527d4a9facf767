from keras_transformer.training.plan import *  # noqa: F403  # FORWARDER
