"""The `serve` command's class, which is in `serve`."""

from keras_transformer.cli.serve import ServeCommand as ServeCommand
