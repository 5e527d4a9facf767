"""A folder or a glob is one corpus for each direction."""

import struct

import polib
import pytest

from keras_transformer import ParallelCorpus, TranslationMemory
from keras_transformer.data.selection import CorpusSelection
from keras_transformer.errors import UserError
from keras_transformer.files.reading import InputFile, read_lines
from keras_transformer.languages.directions import Directions
from keras_transformer.memory.files import MemoryFiles
from tests.corpus.support import TEXT_FORMATS, read, read_reported, save, zipped

pytestmark = pytest.mark.quick


def catalogue(path, pairs, language, charset="UTF-8", **header):
    """A .po or a .mo file, as polib writes it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = polib.POFile(encoding=charset)
    file.metadata = {"Content-Type": f"text/plain; charset={charset}", "Language": language, **header}
    file.extend(
        one if isinstance(one, polib.POEntry) else polib.POEntry(msgid=one[0], msgstr=one[1]) for one in pairs
    )
    (file.save_as_mofile if path.suffix == ".mo" else file.save)(str(path))
    return path


def big_endian(data):
    count = struct.unpack_from("<I", data, 8)[0]
    numbers = 7 + 4 * count
    return struct.pack(f">{numbers}I", *struct.unpack_from(f"<{numbers}I", data)) + data[4 * numbers :]


@pytest.mark.parametrize("charset", ["UTF-8", "ISO-8859-1"])
def test_a_compiled_catalogue_has_the_pairs_of_its_source(tmp_path, charset):
    entries = [
        polib.POEntry(
            msgid="%d file", msgid_plural="%d files", msgstr_plural={0: "%d Datei", 1: "%d Dateien"}
        ),
        polib.POEntry(msgid="Open", msgstr="Öffnen", msgctxt="menu"),
    ]
    path = catalogue(tmp_path / "app.mo", entries, "de", charset)
    wanted = [("%d file", "%d Datei"), ("%d files", "%d Dateien"), ("Open", "Öffnen")]
    assert read(path) == read(save(tmp_path / "big", big_endian(path.read_bytes()))) == wanted
    assert ParallelCorpus.from_file(path).languages == ("en", "de")
    with pytest.raises(UserError, match="is damaged"):
        read(save(tmp_path / "cut.mo", path.read_bytes()[:-9]))
    with pytest.raises(UserError, match="compiled gettext catalogue"):
        list(read_lines(InputFile.at(path)))


@pytest.mark.parametrize("name", ["C", "POSIX", "C.UTF-8"])
def test_the_c_locale_is_english(tmp_path, name):
    path = catalogue(tmp_path / "a.po", [("Yes", "Ja")], "de", **{"X-Source-Language": name})
    assert ParallelCorpus.from_file(path).languages == ("en", "de")


@pytest.fixture
def project(tmp_path):
    catalogue(tmp_path / "po/de.po", [("Open", "Öffnen")], "de_DE")
    catalogue(tmp_path / "po/de.mo", [("Open", "Veraltet")], "de_DE")
    catalogue(tmp_path / "po/fr.po", [("Open", "Ouvrir")], "fr")
    catalogue(tmp_path / "po/en_GB.po", [("Color", "Colour")], "en_GB")
    catalogue(tmp_path / "po/en.po", [("Open", "Open")], "en")
    catalogue(tmp_path / "po/app.pot", [("Open", "")], "")
    catalogue(tmp_path / "locale/de/LC_MESSAGES/lib.mo", [("Close", "Schließen")], "")
    catalogue(tmp_path / "node_modules/other/de.po", [("Theirs", "Ihres")], "de")
    save(tmp_path / "back.xlf", TEXT_FORMATS["one.xlf"]([("Hund", "Dog")], ("de", "en")))
    save(tmp_path / "prices.csv", "apple,3\npear,4\n")
    save(tmp_path / "po/LINGUAS", "de fr\n")
    save(tmp_path / "po/broken.po", "msgid broken\n")
    save(tmp_path / "sources.zip", zipped({"a.c": "int a;", "b.c": "int b;"}))
    return tmp_path


GERMAN = [("Dog", "Hund"), ("Close", "Schließen"), ("Open", "Öffnen")]


def test_a_project_gives_a_corpus_for_each_language_and_says_what_it_passed_over(project):
    opened = CorpusSelection(files=[project]).open_for_training(Directions())
    assert {one.languages: list(one) for one in opened} == {
        ("en", "de"): GERMAN,
        ("en", "fr"): [("Open", "Ouvrir")],
    }
    pairs, report = read_reported(project, languages=("de", "en"))
    assert pairs == [pair[::-1] for pair in GERMAN]
    said = "\n".join(report.lines())
    assert all(name in said for name in ("app.pot", "LINGUAS", "prices.csv", "broken.po", "sources.zip"))
    with pytest.raises(UserError, match="has 3 languages"):
        read(project)
    with pytest.raises(UserError, match="no pairs from en to ko"):
        read(project, languages=("en", "ko"))
    assert read(project, languages=("en", "en_GB")) == [("Color", "Colour")]
    assert CorpusSelection(files=[project]).test_sets([("en", "de")])[0].pairs == GERMAN


def test_a_glob_takes_only_what_it_matches(project):
    assert read(project / "*/de/LC_MESSAGES/*.mo") == [("Close", "Schließen")]
    assert read(project / "**/fr.po") == [("Open", "Ouvrir")]
    assert read(catalogue(project / "odd[1].po", [("Yes", "Ja")], "de")) == [("Yes", "Ja")]
    with pytest.raises(UserError, match="matches no file"):
        read(project / "*.tmx")


def test_a_memory_takes_folders_globs_and_compiled_catalogues(project):
    corpus = ParallelCorpus.from_file(project, languages=("en", "de"))
    for memory in TranslationMemory(corpus), MemoryFiles([project / "locale/**/*.mo"]):
        assert memory.lookup("Close")[0].target == "Schließen"


def test_a_catalogue_with_no_header_has_the_language_in_its_name(tmp_path):
    catalogue(tmp_path / "admin-de_DE.po", [("Yes", "Ja")], "")
    catalogue(tmp_path / "how-to.po", [("No", "Non")], "")
    assert (read(tmp_path), ParallelCorpus.from_file(tmp_path).languages) == ([("Yes", "Ja")], ("en", "de"))


def test_scripts_and_asked_regions_stay_apart(tmp_path):
    for locale in ("sr", "sr@latin", "zh_CN", "zh_TW", "pt", "pt_BR"):
        catalogue(tmp_path / locale / "LC_MESSAGES/app.mo", [("Open", locale)], locale)
    found = {one.languages[1]: [text for _, text in one] for one in ParallelCorpus.all_from_file(tmp_path)}
    assert found == {
        "pt": ["pt", "pt_BR"],
        "sr-cyrl": ["sr"],
        "sr-latn": ["sr@latin"],
        "zh-cn": ["zh_CN"],
        "zh-tw": ["zh_TW"],
    }
    assert read(tmp_path, languages=("en", "pt_BR")) == [("Open", "pt_BR")]


def test_a_table_without_languages_joins_others_only_if_it_reads_like_them(tmp_path):
    pair = (
        "The children are playing in the garden, and their parents are not at home.",
        "Die Kinder spielen im Garten, und ihre Eltern sind heute nicht zu Hause.",
    )
    save(tmp_path / "more.tsv", f"{pair[1]}\t{pair[0]}\n")
    assert read(tmp_path) == [pair[::-1]]
    catalogue(tmp_path / "de.po", [("Yes", "Ja")], "de")
    assert read(tmp_path) == [("Yes", "Ja"), pair]


def test_a_run_inside_the_folder_does_not_change_the_corpus(tmp_path):
    save(tmp_path / "a.jsonl", '{"source": "Yes", "target": "Ja"}\n')
    before = ParallelCorpus.from_file(tmp_path)
    (tmp_path / "model/training").mkdir(parents=True)
    save(tmp_path / "model/training/run.json", "{}")
    save(tmp_path / "model/training/validation-0.jsonl", '{"source": "No", "target": "Nein"}\n')
    after = ParallelCorpus.from_file(tmp_path)
    assert (after.identity, after.files) == (before.identity, before.files)


def test_a_folder_with_no_corpus_is_refused(tmp_path):
    save(tmp_path / "README.md", "# Hello\n")
    with pytest.raises(UserError, match="has no corpus in it"):
        read(tmp_path)


def test_a_language_that_nobody_has_begun_is_no_direction(tmp_path):
    catalogue(tmp_path / "de.po", [("Open", "Öffnen")], "de")
    catalogue(tmp_path / "ur.po", [("Open", "")], "ur")
    catalogue(tmp_path / "en.po", [("Open", "")], "")
    pairs, report = read_reported(tmp_path)
    assert pairs == [("Open", "Öffnen")]
    assert "Passed over 2 files for having no translations: en.po, ur.po" in report.lines()


def test_regions_beside_their_language_are_read_once(tmp_path):
    for locale in ("es", "es_AR", "es_MX.UTF-8"):
        catalogue(tmp_path / f"{locale}.po", [("Open", locale)], locale)
    assert [(one.languages, len(one)) for one in ParallelCorpus.all_from_file(tmp_path)] == [
        (("en", "es"), 3)
    ]
    assert read(tmp_path, languages=("en", "es_MX")) == [("Open", "es_MX.UTF-8")]
