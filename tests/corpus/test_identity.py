"""A run resumes only if its corpora have the identities that it stored. The release wrote these strings."""

import pytest

from keras_transformer import ParallelCorpus
from tests.corpus.support import FORMATS, PAIRS, save

pytestmark = pytest.mark.quick

KINDS = {
    "raw.tsv": "delimited text",
    "quoted.tsv": "delimited text",
    "comma.csv": "delimited text",
    "semicolon.csv": "delimited text",
    "flat.jsonl": "JSON Lines",
    "nested.jsonl": "JSON Lines",
    "memory.tmx": "TMX",
    "one.xlf": "XLIFF",
    "two.xliff": "XLIFF",
    "messages.po": "PO",
    "book.xlsx": "XLSX",
    "opus.zip": "parallel text",
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(tmp_path, name):
    corpus = ParallelCorpus.from_file(save(tmp_path / name, FORMATS[name](PAIRS, ("en", "de"))))
    assert corpus.identity == KINDS[name] + "; Options(languages=('en', 'de'), encoding=None, columns=None)"


@pytest.mark.parametrize(
    ("encoding", "identity"),
    [
        (None, "parallel text; Options(languages=None, encoding=None, columns=None)"),
        ("latin-1", "parallel text; Options(languages=None, encoding='cp1252', columns=None)"),
        ("UTF8", "parallel text; Options(languages=None, encoding='utf-8', columns=None)"),
        ("utf-8-sig", "parallel text; Options(languages=None, encoding='utf-8', columns=None)"),
        ("euc-kr", "parallel text; Options(languages=None, encoding='cp949', columns=None)"),
        ("gb2312", "parallel text; Options(languages=None, encoding='gb18030', columns=None)"),
        ("Shift_JIS", "parallel text; Options(languages=None, encoding='shift_jis', columns=None)"),
        ("utf-16", "parallel text; Options(languages=None, encoding='utf-16', columns=None)"),
    ],
)
def test_each_spelling_of_an_encoding(tmp_path, encoding, identity):
    files = save(tmp_path / "a", "x"), save(tmp_path / "b", "y")
    assert ParallelCorpus.from_files(*files, encoding=encoding).identity == identity


def test_chosen_columns_and_languages(tmp_path):
    path = save(tmp_path / "a.csv", FORMATS["comma.csv"](PAIRS, ("en", "de")))
    assert (
        ParallelCorpus.from_file(path, columns=(2, "en"), languages=("DE", "en_US")).identity
        == "delimited text; Options(languages=('DE', 'en_US'), encoding=None, columns=('2', 'en'))"
    )


def test_pairs_from_python():
    identity = ParallelCorpus.from_pairs(PAIRS).identity
    assert identity == "pairs; Options(languages=None, encoding=None, columns=None)"
