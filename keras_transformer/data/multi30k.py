"""Multi30k (Elliott et al. 2016, 2017) as a tensorflow-datasets builder."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import tensorflow_datasets as tfds

from keras_transformer.data.corpus import ParallelCorpus
from keras_transformer.errors import UserError
from keras_transformer.progress import say

_COMMIT = "a3d2e0d26b56f3846f66a952536ffed4e401d05a"
_URL = f"https://raw.githubusercontent.com/multi30k/dataset/{_COMMIT}/data/task1/raw"
_STEMS = {"train": "train", "validation": "val", "test": "test_2016_flickr"}
_FILES = {  # size and SHA-256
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


class Multi30k(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Image descriptions in English, translated into German and French: cased and untokenised."""

    name = "multi30k"
    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS: ClassVar = [tfds.core.BuilderConfig(name=name) for name in ("en-de", "en-fr")]

    @property
    def url_infos(self) -> dict[str, Any]:
        info = tfds.download.checksums.UrlInfo
        return {
            _url(name): info(tfds.core.utils.Size(size), sha, name) for name, (size, sha) in _FILES.items()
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
        names = _names(self.builder_config.name)
        if folder := local_copy():
            paths = {split: [folder / name for name in pair] for split, pair in names.items()}
        else:
            paths = dl_manager.download(
                {split: [_url(name) for name in pair] for split, pair in names.items()}
            )
        return {split: self._generate_examples(*pair) for split, pair in paths.items()}

    def _generate_examples(self, source: Path, target: Path) -> Iterator[tuple[int, dict[str, str]]]:
        languages = self.builder_config.name.split("-")
        for line, pair in enumerate(ParallelCorpus.from_files(os.fspath(source), os.fspath(target))):
            yield line, dict(zip(languages, pair, strict=True))


def builder(config: str, **options: Any) -> Multi30k:
    if config not in Multi30k.builder_configs:
        raise UserError(f"Multi30k has no pair {config!r}. Use multi30k/en-de or multi30k/en-fr.")
    if folder := local_copy():
        names = [name for pair in _names(config).values() for name in pair]
        if missing := [name for name in names if not (folder / name).is_file()]:
            raise UserError(f"KERAS_TRANSFORMER_DATA names a copy of Multi30k without {folder / missing[0]}.")
        found = {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in names}
        if changed := [name for name in names if found[name] != _FILES[name][1]]:
            # Kept apart, so that it is never mistaken for the published corpus.
            say(f"{folder / changed[0]} is not the published file; scores will not be comparable.")
            key = hashlib.sha256(str(found).encode()).hexdigest()[:16]
            options["data_dir"] = Path(tfds.core.constants.DATA_DIR, f"multi30k-local-{key}")
    return Multi30k(config=config, **options)


def local_copy() -> Path | None:
    """KERAS_TRANSFORMER_DATA names the folder that holds `multi30k/`, or that folder itself."""
    root = os.environ.get("KERAS_TRANSFORMER_DATA")
    if root and not Path(root).is_dir():
        raise UserError(f"KERAS_TRANSFORMER_DATA is {root}, which is no folder. Correct or unset it.")
    folders = (Path(root, "multi30k"), Path(root)) if root else ()
    return next((folder for folder in folders if (folder / "train.en.gz").is_file()), None)


def _names(config: str) -> dict[str, list[str]]:
    return {split: [f"{stem}.{side}.gz" for side in config.split("-")] for split, stem in _STEMS.items()}


def _url(name: str) -> str:
    return f"{os.environ.get('KERAS_TRANSFORMER_MULTI30K_URL', _URL).rstrip('/')}/{name}"
