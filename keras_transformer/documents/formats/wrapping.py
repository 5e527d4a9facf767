from keras_transformer.documents.segments import *  # noqa: F403  # FORWARDER
