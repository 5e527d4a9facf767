from keras_transformer.visualization.attention import *  # noqa: F403  # FORWARDER
