"""Telling a corpus file's format."""

from keras_transformer.data.readers.base import Options, Reader
from keras_transformer.errors import UserError
from keras_transformer.text.archives import InputFile


def open_file(file: InputFile, options: Options) -> Reader:
    raise UserError(f"{file} is not in a known corpus format. Pass parallel text with --source and --target.")


def is_plain_text(file: InputFile, encoding: str | None) -> bool:
    return True
