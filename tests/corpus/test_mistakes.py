"""What `train` makes of plain mistakes, and what it holds out."""

from random import Random

import pytest

from keras_transformer import ParallelCorpus
from keras_transformer.errors import UserError
from keras_transformer.training.inputs import Inputs, differing_kind
from keras_transformer.training.preparation import read_and_clean
from tests.corpus.support import TEXT_FORMATS, save

pytestmark = pytest.mark.quick

_ENGLISH = "the and not with is house children today we have from garden because only"
_GERMAN = "die und nicht mit ist Haus Kinder heute wir haben von Garten weil nur"
_WORDS = list(zip(_ENGLISH.split(), _GERMAN.split(), strict=True))


def sentences(count, seed=0):
    random = Random(seed)
    drawn = (random.choices(_WORDS, k=random.randint(4, 20)) for _ in range(count))
    return [tuple(map(" ".join, zip(*words, strict=True))) for words in drawn]


PAIRS = sentences(600)


def corpus(pairs, languages=("en", "de")):
    return ParallelCorpus.from_pairs(pairs, languages=languages)


@pytest.fixture
def prepare(tmp_path):
    def prepared(*corpora, valid=(), holdout=0.0, **more):
        inputs = Inputs(corpora, None, valid, hold_out_of=[] if valid else corpora)
        cleaned = read_and_clean(inputs, holdout, tmp_path, **more)
        spools = list(cleaned.corpora.values())
        return (
            [pair[:2] for spool in spools for pair in spool.drain()],
            cleaned.validation.pairs,
            spools[-1].report,
        )

    return prepared


def test_sound_data_passes_and_a_swapped_validation_set_is_turned_round(prepare):
    valid = sentences(5, seed=1)
    for given in valid, [pair[::-1] for pair in valid]:
        pairs, sets, report = prepare(corpus(PAIRS), valid=[corpus(given)])
        assert (pairs, sets, report.lines()) == (PAIRS, {"pairs": valid}, [])


def test_swapped_sides_are_refused_or_turned_like_the_first_corpus(prepare):
    swapped = [pair[::-1] for pair in PAIRS[300:]]
    with pytest.raises(UserError, match="should be en to de, but reads as de to en"):
        prepare(corpus(swapped))
    assert prepare(corpus(PAIRS[:300]), corpus(swapped, None))[0] == PAIRS


def test_one_file_as_both_sides_is_refused(prepare, tmp_path):
    both = ParallelCorpus.from_files(*[save(tmp_path / "train.en", "A dog runs.\n")] * 2)
    for corpora, valid in ([both], []), ([corpus(PAIRS)], [both]):
        with pytest.raises(UserError, match="same text on both sides"):
            prepare(*corpora, valid=valid)
    with pytest.raises(UserError, match="Skipped 600: the target is a copy"):
        prepare(corpus([(source, source) for source, _ in PAIRS]))


@pytest.mark.parametrize("languages", [("en", "de"), None])
def test_copied_targets_are_dropped_and_counted(prepare, languages):
    half = [(source, target if row % 2 else source) for row, (source, target) in enumerate(PAIRS)]
    pairs, _, report = prepare(corpus(half, languages))
    assert (pairs, dict(report.skipped)) == (PAIRS[1::2], {"the target is a copy of the source": 300})


def test_names_and_tasks_within_one_language_keep_their_copies(prepare):
    names = [("North Dakota", "North Dakota"), ("OK", "OK")]
    assert prepare(corpus([*PAIRS, *names, ("Save the file", "Save the file")]))[0] == PAIRS + names
    corrected = [(source.replace("house", "hous"), source) for source, _ in PAIRS]
    assert prepare(corpus(corrected, None))[0] == corrected


def shifted(start, stop):
    """One target is missing at `start`, and one is extra at `stop`."""
    sources, targets = map(list, zip(*PAIRS, strict=True))
    targets.insert(stop, "und")
    del targets[start]
    return corpus(list(zip(sources, targets, strict=True)))


def test_shifted_lines_are_dropped_or_if_many_refused(prepare):
    pairs, _, report = prepare(shifted(200, 300))
    assert pairs == PAIRS[:200] + PAIRS[300:]
    assert "Near line 201, each translation stands 1 line above its source" in report.lines()[0]
    with pytest.raises(UserError, match="about 500 of 600 lines do not translate each other"):
        prepare(shifted(100, 600))
    with pytest.raises(UserError, match="the two sides are unrelated"):
        prepare(corpus([(one[0], other[1]) for one, other in zip(PAIRS, sentences(600, 1), strict=True)]))


def test_a_run_of_an_earlier_release_keeps_its_mistakes(prepare):
    valid = [pair[::-1] for pair in sentences(5, seed=1)]
    given = [*PAIRS, ("Save the file", "Save the file")]
    assert prepare(corpus(given), valid=[corpus(valid)], version=1)[:2] == (given, {"pairs": valid})


def test_a_run_that_took_c_for_a_language_still_knows_its_catalogue():
    then, now = (
        {"training": [{"read_as": f"PO; Options(languages=('{tag}', 'de'), encoding=None)", "sha256": ["1"]}]}
        for tag in ("c", "en")
    )
    assert differing_kind(then, now) is None


def test_whole_files_are_held_out_beside_a_slice(prepare, tmp_path):
    (folder := tmp_path / "po").mkdir()
    files = [PAIRS[start::30] for start in range(30)]
    for number, pairs in enumerate(files):
        save(folder / f"{number}.po", TEXT_FORMATS["messages.po"]([*pairs, ("Stop", "Halt")], ("en", "de")))
    pairs, sets, report = prepare(ParallelCorpus.from_file(folder), holdout=0.05)
    assert list(sets) == ["po (held out)", "po (whole files held out)"]
    sliced, whole = map(set, sets.values())
    assert whole in map(set, files)
    assert sorted([*pairs, *sliced, *whole]) == sorted([*PAIRS, ("Stop", "Halt")])
    assert "Held out 20 pairs in 1 whole file" in "".join(report.lines())
    assert prepare(ParallelCorpus.from_file(folder))[1] == {}


def test_many_corpora_share_one_validation_set(prepare):
    _, sets, _ = prepare(*(corpus(PAIRS[start::5]) for start in range(5)), holdout=0.1)
    assert {name: set(pairs) for name, pairs in sets.items()} == {
        "5 corpora (held out)": set(*prepare(corpus(PAIRS), holdout=0.1)[1].values())
    }
