import gzip

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_transformer import ParallelCorpus
from keras_transformer.errors import UserError
from keras_transformer.files.reading import decode, line_batches
from tests.corpus.support import read, read_reported, save, zipped

pytestmark = pytest.mark.quick


def parallel(folder, source, target, **options):
    return ParallelCorpus.from_files(save(folder / "a.en", source), save(folder / "a.de", target), **options)


@pytest.mark.parametrize("stray", "\r\v\f\x1c\x85\u2028\u2029")
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_stray_line_break_keeps_the_sides_aligned(tmp_path, stray, end):
    corpus = parallel(tmp_path, f"one{stray}two{end}three{end}", "eins zwei\ndrei\n")
    assert list(corpus) == [(f"one{stray}two", "eins zwei"), ("three", "drei")]


def test_unequal_counts_are_refused_before_any_pair(tmp_path):
    with pytest.raises(UserError, match=r"a\.en has 3 lines but .*a\.de has 2"):
        next(iter(parallel(tmp_path, "a\nb\nc\n", "x\ny\n")))


def test_blank_lines_are_kept_in_place_but_not_at_the_end_of_one_file(tmp_path):
    corpus = parallel(tmp_path, "a\n\nc\n\n\n", "x\ny\nz")
    assert list(corpus) == list(corpus) == [("a", "x"), ("", "y"), ("c", "z")]
    assert len(corpus) == 3


def test_each_side_has_its_own_encoding_and_line_ends(tmp_path):
    source = "\ufeffcafé\r\n\ufeffnaïve\r\n"  # two files joined
    corpus = parallel(tmp_path, source, "süß\rÖl\r".encode("cp1252"))
    assert list(corpus) == [("café", "süß"), ("naïve", "Öl")]


def test_a_named_encoding_overrides_the_detected_one_and_says_so(tmp_path, capsys):
    corpus = parallel(tmp_path, "café\n", "süß\n".encode("cp1252"), encoding="windows-1252")
    assert list(corpus) == [("cafÃ©", "süß")]
    [warning] = capsys.readouterr().err.splitlines()
    assert "a.en looks like utf-8, but is read as windows-1252" in warning


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("lines", [0, 1000, 40_000])
def test_one_accent_is_read_however_much_ascii_comes_first(tmp_path, encoding, lines):
    path = save(tmp_path / "a.tsv", "Yes\tJa\n" * lines + "Door\tTür\n", encoding)
    assert read(path)[-1] == ("Door", "Tür")


def test_a_pipe_is_answered_line_by_line_and_may_bring_its_accents_later():
    waiting = [b"Hello\n", b"caf\xc3", b"\xa9\n", b"end\n"]
    batches = line_batches(decode(iter(lambda: waiting.pop(0), None), "pipe"), "pipe")
    assert (next(batches), len(waiting)) == (["Hello"], 3)
    assert (next(batches), len(waiting)) == (["café"], 1)


def test_a_byte_that_does_not_fit_is_refused_with_its_line(tmp_path):
    source = "café\n".encode() * 5000 + b"caf\xe9\n"
    with pytest.raises(UserError, match=r"a\.en, line 5001: byte 0xE9 is not valid UTF-8"):
        list(parallel(tmp_path, source, "x\n" * 5001))
    with pytest.raises(UserError, match=r"does not start with BOM.*utf-16-le"):
        list(parallel(tmp_path, "Hello\n".encode("utf-16-le"), "x\n", encoding="utf-16"))


def test_every_byte_of_latin_1_is_read(tmp_path):
    text = "a\x81\x8d\x8f\x90\x9d" + bytes(range(0xA0, 0x100)).decode("latin-1")  # cp1252 lacks those five
    assert list(parallel(tmp_path, text.encode("latin-1"), "b", encoding="latin-1")) == [(text, "b")]
    with pytest.raises(UserError, match="line 1: byte 0x81 is not valid CP1252"):
        list(parallel(tmp_path, text.encode("latin-1"), "b", encoding="cp1252"))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_unmarked_utf16_with_hardly_any_ascii_is_refused_until_named(tmp_path, encoding):
    line = "今天天气很好我们一起去公园散步然后在湖边的餐厅吃午饭下午再去博物馆参观新的展览晚上回家休息"
    sides = f"{line}\n".encode(encoding) * 30, "A day out\n" * 30
    with pytest.raises(UserError, match=r"`encoding`.*utf-16-le"):
        list(parallel(tmp_path, *sides))
    corpus = parallel(tmp_path, sides[0], sides[1].encode(encoding), encoding=encoding)
    assert list(corpus) == [(line, "A day out")] * 30


@pytest.mark.parametrize(
    ("names", "languages"),
    [
        (("train.en", "train.de.gz"), ("en", "de")),
        (("x.EN.txt", "x.zh_CN.txt"), ("en", "zh")),
        (("x.zh-CN", "x.zh-TW"), ("zh-cn", "zh-tw")),
        (("train.src", "train.tgt"), None),
    ],
)
def test_languages_from_file_names(tmp_path, names, languages):
    assert ParallelCorpus.from_files(*(save(tmp_path / name, "a\n") for name in names)).languages == languages


def test_identity_follows_options_but_not_paths(tmp_path):
    (tmp_path / "moved").mkdir()
    here, there = parallel(tmp_path, "a", "b"), parallel(tmp_path / "moved", "a", "b")
    assert here.identity == there.identity != parallel(tmp_path, "a", "b", encoding="cp949").identity


def test_unusable_files_are_refused(tmp_path):
    good = save(tmp_path / "good", "a\n")
    with pytest.raises(UserError, match="absent does not exist"):
        ParallelCorpus.from_files(good, tmp_path / "absent")
    with pytest.raises(UserError, match="is a folder"):
        ParallelCorpus.from_files(tmp_path, good)
    with pytest.raises(UserError, match="encoding='base64' is not a known text encoding"):
        ParallelCorpus.from_files(good, good, encoding="base64")
    with pytest.raises(UserError, match="cut short"):
        list(parallel(tmp_path, gzip.compress(b"a\n" * 99)[:-9], "b\n"))
    with pytest.raises(UserError, match="not a text file"):
        list(parallel(tmp_path, b"\x7fELF" + bytes(99), "b\n"))


def test_from_pairs_keeps_a_generator_and_composes():
    corpus = ParallelCorpus.from_pairs(pair for pair in [(" e\u0301", "\u1112\u1161\u11ab")])
    assert list(corpus) == list(corpus) == [("é", "한")]
    with pytest.raises(UserError, match="Pair 2 is 'ab'"):
        list(ParallelCorpus.from_pairs([("a", "b"), "ab"]))


def test_opus_zip_says_which_way_it_was_read(tmp_path):
    members = {"README": "x", "B.en-kab.kab": "Azul\n", "B.en-kab.en": "Hi\n", "B.en-kab.ids": "1\n"}
    pairs, report = read_reported(save(tmp_path / "en-kab.txt.zip", zipped(members)))
    assert pairs == [("Hi", "Azul")]
    assert "languages=('kab', 'en')" in report.lines()[0]


def test_zip_of_two_corpora_lists_them(tmp_path):
    members = dict.fromkeys(["train.en", "train.de", "test.en", "test.de"], "a\n")
    with pytest.raises(UserError, match=r"train\.en, train\.de, test\.en, test\.de"):
        read(save(tmp_path / "all.zip", zipped(members)))


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    lines=st.lists(st.text("aé 한😀", min_size=1), min_size=2, max_size=6),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    size=st.integers(1, 9),
)
def test_lines_do_not_depend_on_how_a_pipe_cuts_them(lines, end, encoding, size):
    data = "".join(line + end for line in lines).encode(encoding)
    chunks = [data[start : start + size] for start in range(0, len(data), size)]
    assert [line for batch in line_batches(decode(chunks, "pipe"), "pipe") for line in batch] == lines


def test_a_tilde_is_home_or_else_part_of_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("~$train.en", "train.de"):
        (tmp_path / name).write_text("a\n")
    assert list(ParallelCorpus.from_files("~$train.en", "~/train.de")) == [("a", "a")]


def test_one_line_in_latin_1_does_not_garble_a_file_in_utf_8(tmp_path):
    stray, german = "Café\n".encode("latin-1"), "Die Tür ist schön.\n".encode()
    with pytest.raises(UserError, match="line 3: byte 0xE9 is not valid UTF-8"):
        list(parallel(tmp_path, german * 2 + stray + german * 9, "a\n" * 12))
    with pytest.raises(UserError, match=r"after line \d+ it is in UTF-8"):
        list(parallel(tmp_path, stray + b"Only ASCII here.\n" * 20_000 + german * 9, "a\n" * 20_010))
