"""Translation sets from tensorflow-datasets, in either direction, and Multi30k, which it lacks."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import tensorflow_datasets as tfds

from keras_transformer.data.readers.corpora import ParallelText, as_pairs
from keras_transformer.data.readers.report import ReadOptions, Report
from keras_transformer.errors import UserError, argument
from keras_transformer.files.reading import InputFile
from keras_transformer.languages.tags import Languages, compatible
from keras_transformer.progress import logger

# Multi30k (Elliott et al. 2016, 2017)
_COMMIT = "a3d2e0d26b56f3846f66a952536ffed4e401d05a"
_MULTI30K_URL = f"https://raw.githubusercontent.com/multi30k/dataset/{_COMMIT}/data/task1/raw"
_STEMS = {"train": "train", "validation": "val", "test": "test_2016_flickr"}
_MULTI30K_FILES = {  # size and SHA-256
    "test_2016_flickr.de.gz": (22890, "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8"),
    "test_2016_flickr.en.gz": (21077, "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9"),
    "test_2016_flickr.fr.gz": (22310, "6d326e188d259fb1d04ac19eae3af956559b3a0b93d7635e56c90987c40c8b90"),
    "train.de.gz": (637044, "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6"),
    "train.en.gz": (568929, "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f"),
    "train.fr.gz": (604242, "622e75069e9f4c577425c4f277116ce66e63a2401c0a2312d90073cb12379a3c"),
    "val.de.gz": (24681, "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a"),
    "val.en.gz": (21650, "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28"),
    "val.fr.gz": (23001, "ca3106f1a72390591d25f6c45cb4cd39dec4cd3f123e099748a3ce5256c160e9"),
}


class MissingSplit(UserError):
    """The data set has no split of that name."""


class Dataset:
    """One split of a data set, read in one direction. It is downloaded and prepared on first use."""

    def __init__(self, name: str, split: str, languages: Languages | None) -> None:
        self.builder, self.split = _builder(name), split
        self.feature, held = _translation_feature(name, self.builder.info.features)
        self.languages = _direction(name, held, languages, self.builder.info.supervised_keys)
        _prepare(name, self.builder)
        info = self.builder.info
        if split.partition("[")[0] not in tuple(info.splits):
            raise MissingSplit(f"{name} has no split {split!r}; it has {', '.join(info.splits)}.")
        sizes = {key: (one.num_examples, one.num_bytes) for key, one in sorted(info.splits.items())}
        self.identity = f"{info.full_name} {sizes}"  # runs store it, so it must not change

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


def _prepare(name: str, builder: Any) -> None:
    try:
        with redirect_stdout(sys.stderr):
            if not builder.is_prepared():
                # The default format, TFRecord, can be read only with TensorFlow.
                options = {} if find_spec("tensorflow") else {"file_format": "array_record"}
                builder.download_and_prepare(**options)
    except UserError:
        raise
    except Exception as error:  # each builder has its own ways to fail
        remedy = " Set KERAS_TRANSFORMER_DATA to a folder with a copy." if builder.name == "multi30k" else ""
        raise UserError(f"Could not download and prepare {name}.{remedy}\n{error}") from error


def _builder(name: str) -> Any:
    family, _, config = name.partition("/")
    if family == "multi30k":
        return _multi30k_builder(config or "en-de")
    try:
        return tfds.builder(name)
    except (tfds.core.DatasetNotFoundError, ValueError, TypeError) as error:
        raise UserError(
            f"tensorflow-datasets cannot open {name!r}. Names look like multi30k/en-de or "
            f"wmt14_translate/de-en. ({str(error).strip().splitlines()[0][:300]})"
        ) from None


def _translation_feature(name: str, features: Any) -> tuple[str | None, list[str]]:
    """The key under which examples hold their translation, None if at the top, and its languages."""
    kinds = (tfds.features.Translation, tfds.features.TranslationVariableLanguages)
    nested = features.items() if isinstance(features, tfds.features.FeaturesDict) else ()
    for key, feature in [(None, features), *nested]:
        if isinstance(feature, kinds):
            return key, list(feature.languages or ())
    raise UserError(f"{name} is not a translation data set: it has no Translation feature.")


def _direction(name: str, held: list[str], wanted: Languages | None, default: Any) -> Languages:
    """The `wanted` languages as the data set spells them, or else its `default` direction."""
    if wanted is None:
        choice = default if isinstance(default, tuple) and set(default) <= set(held) else held
        if len(choice) != 2:
            option = argument("languages", "SRC", "TGT")
            raise UserError(f"{name} has the languages {', '.join(held)}. Pick two with {option}.")
        return choice[0], choice[1]
    found = [next((tag for tag in held if tag == want or compatible(tag, want)), None) for want in wanted]
    if not held:
        return wanted
    if found[0] is None or found[1] is None:
        raise UserError(f"{name} has the languages {', '.join(held)}, not {' and '.join(wanted)}.")
    return found[0], found[1]


def _text(value: bytes | str) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class Multi30k(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Image descriptions in English, translated into German and French: cased and untokenised."""

    name = "multi30k"
    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS: ClassVar = [tfds.core.BuilderConfig(name=name) for name in ("en-de", "en-fr")]

    @property
    def url_infos(self) -> dict[str, Any]:
        info = tfds.download.checksums.UrlInfo
        return {
            _multi30k_url(name): info(tfds.core.utils.Size(size), sha, name)
            for name, (size, sha) in _MULTI30K_FILES.items()
        }

    def _info(self) -> Any:
        languages = tuple(self.builder_config.name.split("-"))
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.Translation(languages),
            supervised_keys=languages,
            homepage="https://github.com/multi30k/dataset",
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        names = _multi30k_files(self.builder_config.name)
        if folder := local_multi30k():
            paths = {split: [folder / name for name in pair] for split, pair in names.items()}
        else:
            paths = dl_manager.download(
                {split: [_multi30k_url(name) for name in pair] for split, pair in names.items()}
            )
        return {split: self._generate_examples(*pair) for split, pair in paths.items()}

    def _generate_examples(self, source: Path, target: Path) -> Iterator[tuple[int, dict[str, str]]]:
        languages = self.builder_config.name.split("-")
        text = ParallelText(InputFile.at(source), InputFile.at(target), ReadOptions())
        for index, pair in enumerate(as_pairs(text.rows(Report()))):
            yield index, dict(zip(languages, pair[:2], strict=True))


def _multi30k_builder(config: str) -> Multi30k:
    data_dir = None
    if config not in Multi30k.builder_configs:
        raise UserError(f"Multi30k has no pair {config!r}. Use multi30k/en-de or multi30k/en-fr.")
    if folder := local_multi30k():
        names = [name for pair in _multi30k_files(config).values() for name in pair]
        if missing := [name for name in names if not (folder / name).is_file()]:
            raise UserError(f"KERAS_TRANSFORMER_DATA names a copy of Multi30k without {folder / missing[0]}.")
        found = {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in names}
        if changed := [name for name in names if found[name] != _MULTI30K_FILES[name][1]]:
            # A changed copy gets its own folder, so that it is never mistaken for the published corpus.
            logger.info(f"{folder / changed[0]} is not the published file; scores will not be comparable.")
            key = hashlib.sha256(str(found).encode()).hexdigest()[:16]
            data_dir = Path(tfds.core.constants.DATA_DIR, f"multi30k-local-{key}")
    return Multi30k(config=config, data_dir=data_dir)


def local_multi30k() -> Path | None:
    """The folder with Multi30k's files, if KERAS_TRANSFORMER_DATA names it or the folder above it."""
    root = os.environ.get("KERAS_TRANSFORMER_DATA")
    if root and not Path(root).is_dir():
        raise UserError(f"KERAS_TRANSFORMER_DATA is {root}, which is no folder. Correct or unset it.")
    folders = (Path(root, "multi30k"), Path(root)) if root else ()
    return next((folder for folder in folders if (folder / "train.en.gz").is_file()), None)


def _multi30k_files(config: str) -> dict[str, list[str]]:
    """The names of the two files of each split."""
    return {split: [f"{stem}.{side}.gz" for side in config.split("-")] for split, stem in _STEMS.items()}


def _multi30k_url(name: str) -> str:
    return f"{os.environ.get('KERAS_TRANSFORMER_MULTI30K_URL', _MULTI30K_URL).rstrip('/')}/{name}"
