"""Files of several languages, and the directions of several files."""

import openpyxl
import pytest

from keras_transformer import ParallelCorpus
from keras_transformer.data.selection import CorpusSelection
from keras_transformer.errors import UserError
from keras_transformer.languages.directions import Directions
from keras_transformer.languages.tags import named_direction
from keras_transformer.training.corpus_languages import find_corpus_languages
from tests.support import DATA, needs_data

pytestmark = pytest.mark.quick


def memory(path, *units, source="en-US"):
    """Each unit is its languages' tags, with spaces between. A text is its tag."""
    variants = (
        "".join(f'<tuv xml:lang="{t}"><seg>in {t}</seg></tuv>' for t in unit.split()) for unit in units
    )
    body = "".join(f"<tu>{one}</tu>" for one in variants)
    path.write_text(f'<tmx version="1.4"><header srclang="{source}"/><body>{body}</body></tmx>')
    return path


def read(corpora):
    return {":".join(corpus.languages): list(corpus) for corpus in corpora}


def trained(*files, parent=None):
    parent = Directions(parent)
    corpora = CorpusSelection(files=list(files)).open_for_training(parent)
    routes = find_corpus_languages(corpora, [], False, parent)
    return routes and " ".join(map(":".join, routes.trained))


def test_a_memory_gives_every_pair_from_its_source(tmp_path):
    path = memory(tmp_path / "all.tmx", "de-DE en-US pt-BR pt-PT", "en-GB de-DE", "de-DE pt-BR")
    assert read(ParallelCorpus.all_from_file(path)) == {
        "en:de": [("in en-US", "in de-DE"), ("in en-GB", "in de-DE")],
        "en:pt-br": [("in en-US", "in pt-BR")],
        "en:pt-pt": [("in en-US", "in pt-PT")],
    }
    assert len(read(ParallelCorpus.all_from_file(path, source="de"))["de:pt-br"]) == 2
    with pytest.raises(UserError, match="'it' is not among"):
        ParallelCorpus.all_from_file(path, source="it")
    with pytest.raises(UserError, match="Choose two"):
        ParallelCorpus.from_file(path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "key,English,de,fr\nk_1,Yes,Ja,Oui\nk_2,No,Nein,\n"),
        (
            "a.jsonl",
            '{"translation": {"en": "Yes", "de": "Ja", "fr": "Oui"}}\n'
            '{"translation": {"en": "No", "de": "Nein"}}\n',
        ),
    ],
)
def test_so_does_a_table(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    wanted = {"en:de": [("Yes", "Ja"), ("No", "Nein")], "en:fr": [("Yes", "Oui")]}
    assert read(ParallelCorpus.all_from_file(tmp_path / name)) == wanted


def test_so_does_a_workbook_with_a_sheet_for_each_target(tmp_path):
    book = openpyxl.Workbook()
    for language, word in ("de", "Ja"), ("fr", "Oui"), ("es", "Sí"):
        sheet = book.create_sheet(language)
        sheet.append(["en", language])
        sheet.append(["Yes", word])
    book.save(tmp_path / "a.xlsx")
    found = read(ParallelCorpus.all_from_file(tmp_path / "a.xlsx"))
    assert found == {"en:de": [("Yes", "Ja")], "en:fr": [("Yes", "Oui")], "en:es": [("Yes", "Sí")]}


@needs_data
def test_a_file_of_two_languages_is_read_as_ever():
    path = DATA / "tico19-tmx/all.en-fr.tmx"
    [corpus] = ParallelCorpus.all_from_file(path)
    assert corpus.identity == "TMX; Options(languages=('en', 'fr'), encoding=None, columns=None)"
    assert ParallelCorpus.all_from_file(path, source="fr")[0].languages == ("fr", "en")


def test_the_directions_of_several_files(tmp_path):
    def file(*tags):
        return memory(tmp_path / f"{'+'.join(tags)}.tmx", " ".join(tags), source=tags[0])

    assert trained(file("en", "de"), file("de-AT", "en")) == "en:de"
    assert trained(file("en", "de"), file("en", "fr"), file("fr", "en")) == "en:de en:fr"
    assert trained(file("en", "pt-BR"), file("pt-PT", "en")) == "en:pt-br en:pt-pt"
    assert trained(file("en", "de", "fr")) == "en:de en:fr"
    assert trained(file("en", "de", "fr"), parent=("fr", "en")) == "fr:en"
    assert trained(file("en", "de", "fr"), parent=("en", "es")) == "en:de en:fr"
    assert trained(file("de", "en"), file("en", "fr"), parent=("en", "de")) == "en:de en:fr"


def test_a_name_counts_only_where_it_shows_a_mix(tmp_path):
    german, french, plain = (tmp_path / name for name in ("en-de.tsv", "news.en_fr.tsv", "more.tsv"))
    for path in german, french, plain:
        path.write_text("A dog.\tEin Hund.\n")
    assert trained(german, plain) is None
    assert trained(german, french) == "en:de en:fr"
    assert trained(french, parent=("en", "de")) == "en:fr"
    with pytest.raises(UserError, match=r"languages of more\.tsv are not known"):
        trained(german, french, plain)
    names = "en-pt_BR.tsv", "ui-strings.tsv", "open-data.csv"
    assert list(map(named_direction, names)) == [("en", "pt"), None, None]
