from keras_transformer.text.tokenizer import *  # noqa: F403  # FORWARDER
