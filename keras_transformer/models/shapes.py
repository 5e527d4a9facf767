from keras_transformer.models.stored import *  # noqa: F403  # FORWARDER
