"""The stored index: used again, never stale, private, safe under concurrent starts, and bounded."""

import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from keras_transformer import ParallelCorpus, TranslationMemory
from keras_transformer.data.generated import generated_pairs
from keras_transformer.errors import UserError
from keras_transformer.memory import cache, index
from keras_transformer.memory.files import MemoryFiles
from tests.memory.support import EN_DE, cache_folder, catalogue, message, write  # noqa: F401

pytestmark = pytest.mark.quick

PAIRS = list(dict(generated_pairs(60)).items())
TABLE = "en\tde\n" + "".join(f"{source}\t{target}\n" for source, target in PAIRS)
SOURCE, TARGET = PAIRS[0]


@pytest.fixture(autouse=True)
def indexed(monkeypatch):
    """The sources that have been indexed. Files of any size are stored."""
    sources, documents = [], index._documents
    monkeypatch.setattr(cache, "LEAST_BYTES", 0)
    monkeypatch.setattr(index, "_documents", lambda *entry: sources.append(entry[0]) or documents(*entry))
    return sources


@pytest.fixture
def table(tmp_path):
    return write(tmp_path / "memory.tsv", TABLE)


def answer(path, text=SOURCE):
    return MemoryFiles([path]).exact(text, EN_DE)


def stored(folder):
    return [path.parent for path in folder.glob("*/*/record.json")]


def test_the_same_content_is_indexed_once(table, indexed, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    moved = shutil.copy(table, tmp_path / "elsewhere")
    assert [answer(table), answer(table), answer(moved)] == [TARGET] * 3
    assert len(indexed) == len(PAIRS)
    for _ in range(2):
        assert TranslationMemory(ParallelCorpus.from_file(table)).lookup(SOURCE)[0].target == TARGET
    assert len(indexed) == 2 * len(PAIRS)


def test_a_change_indexes_only_what_is_new_and_replaces_the_old_index(table, indexed, cache_folder):  # noqa: F811
    before = MemoryFiles([table])
    assert before.exact(SOURCE, EN_DE) == TARGET
    indexed.clear()
    write(table, TABLE.replace("{}\t{}\n".format(*PAIRS[1]), "") + f"{SOURCE}\tBesser.\n")
    assert (answer(table), indexed) == ("Besser.", [SOURCE])
    assert PAIRS[1][0] not in [one.source for one in MemoryFiles([table]).lookup(PAIRS[1][0], count=9)]
    assert len(stored(cache_folder)) == 1
    assert before.exact(SOURCE, EN_DE) == TARGET
    write(table, TABLE)
    assert answer(table) == TARGET


def test_a_change_that_keeps_size_and_time_counts(table):
    assert answer(write(table, "en\tde\nSave\tSichern\n"), "Save") == "Sichern"
    before = table.stat()
    os.utime(write(table, "en\tde\nSave\tSichere\n"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert answer(table, "Save") == "Sichere"


def test_a_file_that_changes_while_it_is_read_leaves_no_index(table):
    memory = MemoryFiles([table])
    write(table, f"{TABLE}{SOURCE}\tBesser.\n")
    memory.indexes(EN_DE)
    assert answer(write(table, TABLE)) == TARGET


def test_a_fault_late_in_a_file_keeps_the_earlier_index(tmp_path, indexed):
    good = catalogue(message("Save", "Sichern") + message("Open", "Öffnen"))
    path = write(tmp_path / "de.po", good)
    assert answer(path, "Save") == "Sichern"
    with pytest.raises(UserError, match="not valid gettext"):
        answer(write(path, good + 'msgid "Close\nmsgstr "Zu"\n'), "Save")
    assert (answer(write(path, good), "Open"), indexed) == ("Öffnen", ["Save", "Open"])


def test_another_version_indexes_again(table, indexed, monkeypatch):
    answer(table)
    monkeypatch.setattr(cache, "FORMAT_VERSION", cache.FORMAT_VERSION + 1)
    assert (answer(table), len(indexed)) == (TARGET, 2 * len(PAIRS))


@pytest.mark.parametrize("pattern", ["record.json", "ages.npy", "meta.json", "*.store", "*.idx"])
def test_a_damaged_index_is_made_again(table, cache_folder, pattern, capsys):  # noqa: F811
    answer(table)
    next(stored(cache_folder)[0].glob(pattern)).write_bytes(b"\0\1")
    assert answer(table) == TARGET
    assert "cannot be stored" not in capsys.readouterr().err


def test_only_its_owner_can_read_it(table, cache_folder):  # noqa: F811
    cache_folder.mkdir(0o777, parents=True)
    answer(table)
    assert stat.S_IMODE(cache_folder.stat().st_mode) == 0o700


def test_it_works_where_nothing_can_be_stored(table, tmp_path, capsys):
    write(tmp_path / "cache", "a file is in the folder's place")
    assert answer(table) == TARGET
    assert "cannot be stored" in capsys.readouterr().err


def test_of_several_starts_at_once_one_indexes(table, indexed):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, [table] * 4)) == [TARGET] * 4
    assert len(indexed) == len(PAIRS)


def test_the_least_recently_used_makes_room(tmp_path, indexed, cache_folder, monkeypatch):  # noqa: F811
    first, second, third = (write(tmp_path / f"{name}.tsv", TABLE) for name in "abc")
    answer(first)
    size = sum(path.stat().st_size for path in stored(cache_folder)[0].iterdir())
    monkeypatch.setattr(cache, "MOST_BYTES", 2.5 * size)
    for path in (second, first, third, first):
        answer(path)
    assert (len(stored(cache_folder)), len(indexed)) == (2, 3 * len(PAIRS))
    monkeypatch.setattr(cache, "MOST_IDLE_SECONDS", 0)
    answer(second)
    assert len(stored(cache_folder)) == 1
