"""Translation sets from tensorflow-datasets, in either direction."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import tensorflow_datasets as tfds

from keras_transformer.data import multi30k
from keras_transformer.errors import UserError
from keras_transformer.formats.languages import compatible


@dataclass(frozen=True)
class Dataset:
    builder: Any
    split: str
    languages: tuple[str, str]
    feature: str | None  # where the translation is nested, if it is

    @property
    def splits(self) -> tuple[str, ...]:
        return tuple(self.builder.info.splits)

    @property
    def identity(self) -> str:
        info = self.builder.info
        sizes = {name: (split.num_examples, split.num_bytes) for name, split in sorted(info.splits.items())}
        return f"{info.full_name} {sizes}"

    def pairs(self) -> Iterator[tuple[str, str]]:
        for example in self._examples():
            texts = example if self.feature is None else example[self.feature]
            if "language" in texts:  # each example has its own set of languages
                texts = dict(zip(map(_text, texts["language"]), texts["translation"], strict=True))
            if all(language in texts for language in self.languages):
                yield _text(texts[self.languages[0]]), _text(texts[self.languages[1]])

    def _examples(self) -> Iterator[Any]:
        if self.builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
            yield from self.builder.as_data_source(self.split)
            return
        if not find_spec("tensorflow"):
            raise UserError(f"{self.builder.data_dir} holds TFRecords, and reading those needs TensorFlow.")
        examples = self.builder.as_dataset(self.split, read_config=tfds.ReadConfig(try_autocache=False))
        if self.feature is not None or "language" in examples.element_spec:
            yield from examples.as_numpy_iterator()
            return
        for batch in examples.batch(4096).as_numpy_iterator():  # one at a time is fifty times slower
            for source, target in zip(*(batch[language] for language in self.languages), strict=True):
                yield {self.languages[0]: source, self.languages[1]: target}


def open_dataset(name: str, split: str, languages: tuple[str, str] | None) -> Dataset:
    """Find the data set, and download and prepare it unless that has been done."""
    builder = _builder(name)
    feature, held = _translation_feature(name, builder.info.features)
    direction = _direction(name, held, languages, builder.info.supervised_keys)
    try:
        with redirect_stdout(sys.stderr):
            if not builder.is_prepared():
                builder.download_and_prepare(
                    **({} if find_spec("tensorflow") else {"file_format": "array_record"})
                )
    except UserError:
        raise
    except Exception as error:  # each builder has its own ways to fail
        remedy = " Set KERAS_TRANSFORMER_DATA to a folder with a copy." if builder.name == "multi30k" else ""
        raise UserError(f"Could not download and prepare {name}.{remedy}\n{error}") from error
    dataset = Dataset(builder, split, direction, feature)
    if split.partition("[")[0] not in dataset.splits:
        raise MissingSplit(f"{name} has no split {split!r}; it has {', '.join(dataset.splits)}.")
    return dataset


class MissingSplit(UserError):
    pass


def _builder(name: str) -> Any:
    family, _, config = name.partition("/")
    if family == "multi30k":
        return multi30k.builder(config or "en-de")
    try:
        return tfds.builder(name)
    except (tfds.core.DatasetNotFoundError, ValueError, TypeError) as error:
        raise UserError(
            f"tensorflow-datasets cannot open {name!r}. Names look like multi30k/en-de or "
            f"wmt14_translate/de-en. ({str(error).strip().splitlines()[0][:300]})"
        ) from None


def _translation_feature(name: str, features: Any) -> tuple[str | None, list[str]]:
    kinds = (tfds.features.Translation, tfds.features.TranslationVariableLanguages)
    nested = features.items() if isinstance(features, tfds.features.FeaturesDict) else ()
    for key, feature in [(None, features), *nested]:
        if isinstance(feature, kinds):
            return key, list(feature.languages or ())
    raise UserError(f"{name} is not a translation data set: it has no Translation feature.")


def _direction(name: str, held: list[str], wanted: tuple[str, str] | None, default: Any) -> tuple[str, str]:
    if wanted is None:
        choice = default if isinstance(default, tuple) and set(default) <= set(held) else held
        if len(choice) != 2:
            raise UserError(f"{name} has the languages {', '.join(held)}. Pick two with --languages SRC TGT.")
        return choice[0], choice[1]
    found = [next((tag for tag in held if tag == want or compatible(tag, want)), None) for want in wanted]
    if not held:
        return wanted
    if found[0] is None or found[1] is None:
        raise UserError(f"{name} has the languages {', '.join(held)}, not {' and '.join(wanted)}.")
    return found[0], found[1]


def _text(value: bytes | str) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
