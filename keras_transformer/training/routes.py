from keras_transformer.training.corpus_languages import find_corpus_languages as find_routes  # noqa  # FORWARDER
