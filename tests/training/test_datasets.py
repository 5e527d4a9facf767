import functools
import gzip
import hashlib
import json
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tensorflow_datasets as tfds

from keras_transformer import ParallelCorpus
from keras_transformer.data import datasets
from keras_transformer.data.generated import generated_pairs
from keras_transformer.errors import UserError
from tests.support import DATA, needs_data

PAIRS = generated_pairs(300)


@pytest.fixture(autouse=True)
def data_dir(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A server on loopback with small files under Multi30k's names, whose checksums the builder is given."""
    folder = tmp_path / "mirror"
    folder.mkdir()
    for stem, pairs in ("train", PAIRS[20:]), ("val", PAIRS[:10]), ("test_2016_flickr", PAIRS[10:20]):
        for language, side in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
            name, content = f"{stem}.{language}.gz", gzip.compress("\n".join(side).encode())
            (folder / name).write_bytes(content)
            checksum = len(content), hashlib.sha256(content).hexdigest()
            monkeypatch.setitem(datasets._MULTI30K_FILES, name, checksum)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("KERAS_TRANSFORMER_MULTI30K_URL", f"http://127.0.0.1:{server.server_port}")
        yield folder
        server.shutdown()


def test_multi30k_downloads_once(mirror):
    assert list(ParallelCorpus.from_dataset("multi30k/en-de", "test")) == PAIRS[10:20]
    for path in mirror.iterdir():
        path.unlink()
    assert list(ParallelCorpus.from_dataset("multi30k/en-de", "train")) == PAIRS[20:]


def test_a_download_with_a_wrong_checksum_is_refused(mirror):
    (mirror / "train.de.gz").write_bytes(gzip.compress(b"tampered\n" * 280))
    with pytest.raises(UserError, match=r"(?si)KERAS_TRANSFORMER_DATA.*checksum"):
        ParallelCorpus.from_dataset("multi30k/en-de", "train")


@needs_data
def test_the_checksums_are_those_of_the_real_files(monkeypatch):
    for name, (size, digest) in datasets._MULTI30K_FILES.items():
        content = (DATA / "multi30k" / name).read_bytes()
        assert (len(content), hashlib.sha256(content).hexdigest()) == (size, digest)
    monkeypatch.setenv("KERAS_TRANSFORMER_DATA", str(DATA))
    files = [DATA / f"multi30k/test_2016_flickr.{language}.gz" for language in ("en", "fr")]
    assert list(ParallelCorpus.from_dataset("multi30k/en-fr", "test")) == list(
        ParallelCorpus.from_files(*files)
    )


class SpelledNumbers(tfds.core.GeneratorBasedBuilder):
    """Laid out as wmt14_translate/de-en is."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = tfds.features.Translation(("de", "en"))
        return tfds.core.DatasetInfo(builder=self, features=features, supervised_keys=("de", "en"))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(PAIRS[5:]), "validation": self._generate_examples(PAIRS[:5])}

    def _generate_examples(self, pairs):
        return enumerate({"en": en, "de": de} for en, de in pairs)


def test_any_translation_set_trains_in_either_direction(train, tmp_path):
    assert set(ParallelCorpus.from_dataset("spelled_numbers", "validation")) == {
        pair[::-1] for pair in PAIRS[:5]
    }
    with pytest.raises(UserError, match="de, en, not en and fr"):
        ParallelCorpus.from_dataset("spelled_numbers", "train", languages=("en", "fr"))
    assert "295 pairs to train on" in train(
        "--dataset", "spelled_numbers", "--languages", "en", "de", "--steps", 2
    )
    manifest = json.loads((tmp_path / "model/manifest.json").read_text())
    assert manifest["languages"] == ["en", "de"]
    assert "validation" in next(iter(manifest["history"]["scores"]["validation"]))
