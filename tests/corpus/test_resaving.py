"""However a file was saved, it gives the same pairs or a message that names the cause."""

import bz2
import gzip
import lzma
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_transformer import ParallelCorpus
from keras_transformer.errors import UserError
from tests.corpus.support import FORMATS, PAIRS, TEXT_FORMATS, read, save, zipped

pytestmark = pytest.mark.quick

EN_DE = ("en", "de")
RESAVINGS = {
    "utf-8": str.encode,
    "utf-8 with mark": lambda text: text.encode("utf-8-sig"),
    "utf-16 with mark": lambda text: text.encode("utf-16"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "blank lines around": lambda text: f"\n{text}\n  \n".encode(),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
}


@pytest.mark.parametrize("name", TEXT_FORMATS)
@pytest.mark.parametrize("resaving", RESAVINGS)
def test_resaved_text(tmp_path, name, resaving):
    path = save(tmp_path / name, RESAVINGS[resaving](FORMATS[name](PAIRS, EN_DE)))
    corpus = ParallelCorpus.from_file(path)
    assert (list(corpus), corpus.languages) == (PAIRS, EN_DE)


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "opus.zip"])
def test_compressed_and_renamed(tmp_path, name):
    content = save(tmp_path / name, FORMATS[name](PAIRS, EN_DE)).read_bytes()
    files = {
        name.upper(): content,
        "no_suffix": content,
        f"{name}.GZ": gzip.compress(content),
        f"{name}.bz2": bz2.compress(content),
        f"{name}.xz": lzma.compress(content),
        "one.zip": zipped({name: content, f"__MACOSX/._{name}": "x"}),
    }
    for file, data in files.items():
        assert read(save(tmp_path / file, data)) == PAIRS, file


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("tags", [("EN", "DE"), ("en-US", "de-DE"), ("en_US", "de_AT"), ("eng", "deu")])
def test_language_spellings_and_direction(tmp_path, name, tags):
    path = save(tmp_path / name, FORMATS[name](PAIRS, tags))
    assert read(path, languages=EN_DE) == PAIRS
    assert read(path, languages=("DE", "en_US")) == [pair[::-1] for pair in PAIRS]
    with pytest.raises(UserError, match=r"(?i)no pairs from en to fr.*\bde.*languages=\("):
        read(path, languages=("en", "fr"))


@pytest.mark.parametrize("name", TEXT_FORMATS)
@pytest.mark.parametrize(
    ("encoding", "target"),
    [
        ("cp1252", "Café – „süß“"),
        ("cp949", "안녕하세요, 오늘은 똠양꿍을 먹습니다"),
        ("shift_jis", "表を見て"),
    ],
)
def test_legacy_encodings_are_detected_with_one_warning(tmp_path, capsys, name, encoding, target):
    pairs = [("Hi there", "Hallo"), ("Look", target)]
    text = FORMATS[name](pairs, EN_DE)
    path = save(tmp_path / name, text, encoding)
    assert read(path) == pairs
    [warning] = capsys.readouterr().err.splitlines()
    assert f"{name} is not UTF-8, so it is read as" in warning
    line = text[: text.index(target)].count("\n") + 1
    with pytest.raises(UserError, match=rf"{name}, line {line}: .*(`encoding`|encoding=)"):
        read(path, encoding="utf-8")
    assert read(path, encoding=encoding) == pairs


def test_a_csv_from_excel_opens_with_no_flag(tmp_path):
    content = b'English;German\r\nSize;Gr\xf6\xdfe\r\n"5 \x80; \x93net\x94";"5 \x80; \x84netto\x93"\r\n'
    assert read(save(tmp_path / "a.csv", content)) == [("Size", "Größe"), ("5 €; “net”", "5 €; „netto“")]


@pytest.mark.parametrize("name", ["memory.tmx", "messages.po"])
def test_a_declared_encoding_counts_however_far_down_it_is_needed(tmp_path, name):
    pairs = [("Yes " * 100 + "sir", "Ja")] * 700 + [("Price", "5 €")]
    text = FORMATS[name](pairs, EN_DE).replace("UTF-8", "ISO-8859-15")
    assert read(save(tmp_path / name, text, "iso-8859-15")) == pairs


@pytest.mark.parametrize("name", ["memory.tmx", "messages.po"])
def test_declared_encoding_is_believed_unless_the_file_was_resaved(tmp_path, name):
    text = FORMATS[name](PAIRS, EN_DE).replace("UTF-8", "ISO-8859-1")
    assert read(save(tmp_path / name, text, "cp1252")) == PAIRS
    assert read(save(tmp_path / name, text, "utf-8")) == PAIRS


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_a_file_of_blank_lines_is_called_empty(tmp_path, name):
    with pytest.raises(UserError, match="is empty"):
        read(save(tmp_path / name, "\r\n \r\n"))


def test_seven_bit_japanese_is_not_taken_for_utf8(tmp_path):
    path = save(tmp_path / "a.tsv", "Cat\t猫です\n", "iso2022_jp")
    assert read(path) == read(path, encoding="iso2022_jp") == [("Cat", "猫です")]


_characters = st.characters(exclude_categories=("Cc", "Cs", "Cn"), exclude_characters="\ufeff")
_tricky = st.sampled_from([*"\"',;\\<>&#%= \u2028\x85", '""', "]]>", "\\n", "msgid"])
_texts = (
    st.lists(_characters | _tricky, min_size=1, max_size=12)
    .map(lambda parts: unicodedata.normalize("NFC", "".join(parts)).strip())
    .filter(bool)
)


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(pairs=st.lists(st.tuples(_texts, _texts), min_size=1, max_size=5))
def test_random_pairs_come_back(tmp_path_factory, name, pairs):
    if name == "raw.tsv":  # without a bare quote, it could as well be a spreadsheet's TSV
        pairs = [*pairs, ('5" disk', "Diskette")]
    path = save(tmp_path_factory.getbasetemp() / name, FORMATS[name](pairs, EN_DE))
    assert read(path) == pairs
