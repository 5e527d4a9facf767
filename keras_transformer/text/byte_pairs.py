from keras_transformer.text.bpe import *  # noqa: F403  # FORWARDER
from keras_transformer.text.tokenizer import *  # noqa: F403  # FORWARDER
