from keras_transformer.text.sentences import *  # noqa: F403  # FORWARDER
