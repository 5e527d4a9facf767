"""Distillation and back-translation: a real model makes the pairs."""

import json
import re
import shutil
from pathlib import Path

import pytest
import sacrebleu

import keras_transformer
from keras_transformer import ParallelCorpus, Translator
from keras_transformer.cli.main import app
from keras_transformer.data.generated import generated_pairs
from keras_transformer.data.readers.report import Pair, Report
from keras_transformer.errors import Adapted, UserError
from keras_transformer.inference.results import Translation
from keras_transformer.languages.choosing import offering
from keras_transformer.training import synthetic_pairs
from keras_transformer.training.corpus_languages import CorpusLanguages
from keras_transformer.training.inputs import Inputs, Role
from keras_transformer.training.plan import Plan, RunFolder
from keras_transformer.training.planning import _other_data
from keras_transformer.training.preparation import PreparedData, read_and_clean
from keras_transformer.training.synthetic_pairs import BACK_TRANSLATED_TAG, Teacher
from tests import trained_model
from tests.support import SMALL_MODEL, write_pairs

PAIRS = generated_pairs(400)
MORE = [pair for pair in generated_pairs(150, seed=1) if pair not in PAIRS]
BACKWARDS = [(german, english) for english, german in PAIRS]
SIZES = {"num_layers": 1, "d_model": 16, "d_ff": 32, "vocab_size": 400, "tokens": 256, "xla": False}


@pytest.fixture(scope="module")
def teacher(once):
    """The stored model, which translates these pairs from English to German."""
    return once("trained", trained_model.unpack) / "model"


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def prepared(folder):
    """The run's plan, and each of its corpora as ids and as text."""
    plan, corpora = Plan.read(RunFolder(folder)), PreparedData(RunFolder(folder).data).corpora
    ids = [[corpus.pair(index) for index in range(len(corpus))] for corpus in corpora]
    return plan, ids, [[tuple(plan.tokenizers[0].decode(pair)) for pair in one] for one in ids]


@pytest.mark.usefixtures("short_runs")
def test_a_student_learns_both_kinds_of_pairs_and_is_measured_on_the_real_ones(teacher, tmp_path, capsys):
    pairs = [(source, f"{target} Falsch.") for source, target in PAIRS]
    corpus = write_pairs(tmp_path / "train", pairs)
    text = write_lines(tmp_path / "more.txt", [source for source, _ in MORE + PAIRS])
    words = ["distill", teacher, *corpus, "--monolingual", text, *SMALL_MODEL[2:], "--steps", 2]
    words += [
        "--quantization",
        "float32",
        "--set=xla=false",
        "--set=holdout=0.1",
        "--weight=3",
        "--weight=1",
        "--out",
        tmp_path / "student",
    ]
    app(list(map(str, words)), standalone_mode=False)
    table = capsys.readouterr().out

    plan, _, (real, distilled, more) = prepared(tmp_path / "student")
    assert (plan.recipe.preset, plan.recipe.beam_size, plan.config.num_decoder_layers) == ("student", 1, 2)
    [held] = PreparedData(RunFolder(tmp_path / "student").data).validation.values()
    assert len(held) > 20
    assert set(held) <= set(pairs)
    sources, references = zip(*held, strict=True)
    assert set(real) == set(pairs) - set(held)
    assert not set(sources) & {source for source, _ in distilled + more}
    inputs = Inputs([ParallelCorpus.from_pairs(pairs)], teacher=Teacher(teacher), monolingual=[text])
    assert [corpus.weight for corpus in inputs.training_corpora(None, plan.weights)] == [1.5, 1.5, 1]
    assert len(distilled) > 300
    assert len(more) > len(distilled) + 100
    model = Translator.load(teacher, engine="onnx")
    assert model.translate([source for source, _ in distilled + more]) == [one for _, one in distilled + more]
    assert list(ParallelCorpus.from_file(tmp_path / "student/training/translations/pairs-2.jsonl")) == more

    rows = {name: figures.split() for name, figures in re.findall(r"^(Teacher|Student)(.*)", table, re.M)}
    bleu = sacrebleu.corpus_bleu(model.translate(sources), [references]).score
    size = next(teacher.glob("weights-*")).stat().st_size
    assert [rows["Teacher"][at] for at in (0, 1, 3)] == ["5", f"{bleu:.2f}", f"{size / 1e6:.1f}"]
    assert rows["Student"][0] == "1"


def test_back_translations_are_tagged_made_once_and_part_of_the_run(train, teacher, tmp_path, monkeypatch):
    # German to English, so that the stored model is the reverse.
    pairs = {"train": BACKWARDS[:300], "valid": BACKWARDS[300:320]}
    for name, own in pairs.items():
        write_pairs(tmp_path / name, [pair[::-1] for pair in own])
    args = ["--source", tmp_path / "train.de", "--target", tmp_path / "train.en"]
    args += ["--valid-source", tmp_path / "valid.de", "--valid-target", tmp_path / "valid.en"]
    english = [source for source, _ in MORE]
    text = write_lines(
        tmp_path / "text.txt", [*english, "", english[0], pairs["valid"][0][1], "Secret words."]
    )
    args += ["--exclude", write_lines(tmp_path / "secret.txt", ["Secret words."])]
    synthetic = ["--back-translate", text, "--reverse", teacher]
    log = train(*args, *synthetic, "--steps", 2)
    for reason in ("duplicate", "also in the validation set", "excluded by secret.txt"):
        assert re.search(rf"Skipped 1: {reason}\. For example, line \d+: '[^']*'\n", log)

    plan, ids, (real, made) = prepared(tmp_path / "model")
    tag = plan.tokenizers[0].piece_names.index(BACK_TRANSLATED_TAG)
    assert plan.config.vocab_size == 400
    assert [{source[0] == tag for source, _ in one} for one in ids] == [{False}, {True}]
    assert real == pairs["train"]
    assert len(made) > 0.8 * len(english)
    reverse = Translator.load(teacher, quantization="int8")
    assert reverse.translate([target for _, target in made]) == [source for source, _ in made]
    assert tag not in plan.tokenizers[0].encode([BACK_TRANSLATED_TAG])[0]

    monkeypatch.setattr(Teacher, "open", lambda self: pytest.fail("translated again"))
    shutil.rmtree(tmp_path / "model/training/data")
    assert "Resuming from step 2" in train(*args, *synthetic, "--steps", 3)
    assert prepared(tmp_path / "model")[2] == [real, made]
    with pytest.raises(UserError, match=r"a run with the reverse model .*model, which is now left out"):
        train(*args, "--steps", 4)


@pytest.mark.parametrize(
    ("then", "now", "message"),
    [
        (None, ("a", "int8"), "no teacher model"),
        (("a", "int8"), ("a", "float32"), "the teacher model in int8, not float32"),
        (("a", "int8"), ("b", "int8"), "another teacher model (runs/t5, as it was then)"),
    ],
)
def test_a_refusal_to_resume_says_how_the_teacher_differs(then, now, message):
    entries = (
        [{"name": "runs/t5", "sha256": one[0], "read_as": one[1]}] if one else [] for one in (then, now)
    )
    assert _other_data("teacher", *entries) == message


@pytest.mark.usefixtures("short_runs")
def test_fine_tuning_adds_the_tag_to_the_parents_vocabulary(teacher, tmp_path):
    reverse = shutil.copytree(teacher, tmp_path / "reverse")
    manifest = json.loads((reverse / "manifest.json").read_text())
    (reverse / "manifest.json").write_text(json.dumps({**manifest, "languages": None}))
    text = write_lines(tmp_path / "text.txt", [source for source, _ in MORE])
    settings = {"steps": 1, "xla": False, "holdout": 0, "weights": [3, 1]}
    with pytest.warns(Adapted) as caught:  # English where German belongs, and so the other way round
        corpus = ParallelCorpus.from_pairs(PAIRS)
        keras_transformer.train(
            corpus, tmp_path / "out", None, teacher, back_translate=text, reverse=reverse, **settings
        )
    said = "\n".join(str(one.message) for one in caught)
    assert "text.txt should be in the corpus's target language, but reads like its sources" in said
    assert "reverse writes should be in the corpus's source language" in said
    plan, ids, _ = prepared(tmp_path / "out")
    assert plan.tokenizers[0].piece_names[400:] == [BACK_TRANSLATED_TAG]
    assert {source[0] for source, _ in ids[1]} == {400}


def test_each_corpus_has_its_role_languages_and_weight_in_the_stored_order(teacher):
    model, given = Teacher(teacher), [ParallelCorpus.from_pairs(PAIRS)] * 2
    texts = {"monolingual": [Path("a.txt")], "back_translate": [Path("b.txt")]}
    inputs = Inputs(given, teacher=model, reverse=model, **texts)
    languages = CorpusLanguages((("en", "de"), ("en", "fr")), (), both_ways=True)
    corpora = inputs.training_corpora(languages, [2, 4, 5, 6])
    assert [(one.role, ":".join(one.languages), one.weight) for one in corpora] == [
        (Role.GIVEN, "en:de", 1),
        (Role.GIVEN, "en:fr", 2),
        (Role.REVERSED, "de:en", 1),
        (Role.REVERSED, "fr:en", 2),
        (Role.DISTILLED, "en:de", 1),
        (Role.DISTILLED, "en:fr", 2),
        (Role.DISTILLED, "de:en", 1),
        (Role.DISTILLED, "fr:en", 2),
        (Role.MONOLINGUAL, "en:de", 5),
        (Role.BACK_TRANSLATED, "en:de", 6),
    ]
    assert [one.origin for one in corpora[2:8]] == corpora[:2] + corpora[:4]


class Scripted:
    """Stands in for a model, to give the outputs that a good one does not, and to stop half-way."""

    def __init__(self, outputs, calls=99):
        self.outputs, self.calls, self.seen = outputs, calls, []

    def search(self, texts, **options):
        if not self.calls:
            raise KeyboardInterrupt
        self.calls -= 1
        self.seen += texts
        found = (self.outputs.get(text, (f"{options.get('target_language')}: {text}",)) for text in texts)
        return [Translation(text, 0.0, False, (), warnings=tuple(codes)) for text, *codes in found]


def translated(teacher, model, texts, folder, report=None):
    wrapper = Teacher(teacher)
    wrapper.open = lambda: model
    lines = [Pair(text, "", number) for number, text in enumerate(texts, 1)]
    return list(wrapper.translate(lines, len(lines), None, folder, report or Report()))


def test_poor_translations_are_dropped_and_counted(teacher, tmp_path):
    outputs = {
        "good": ("sehr sehr gut",),
        "no no no": ("nein nein nein",),
        "loop": ("ein Hund und ein Hund und ein Hund und",),
        **{code: ("egal", code) for code in ("cut", "characters", "number", "untranslated")},
    }
    found = translated(teacher, Scripted(outputs), outputs, tmp_path, report := Report())
    assert [pair.source for pair in found] == ["good", "no no no"]
    assert list(report.skipped.values()) == [1] * 5


def test_an_interrupted_or_damaged_translation_goes_on_where_it_must(teacher, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(synthetic_pairs, "_CHUNK_LINES", 2)
    texts = list("abcde")
    with pytest.raises(KeyboardInterrupt):
        translated(teacher, Scripted({}, calls=1), texts, tmp_path)
    [first] = tmp_path.iterdir()
    whole = translated(teacher, model := Scripted({}), texts, tmp_path)
    assert model.seen == texts[2:]
    assert capsys.readouterr().err.count("Going on after 2 lines translated earlier") == 1
    assert [pair.target for pair in whole] == [f"None: {text}" for text in texts]
    first.write_bytes(first.read_bytes()[:-3])
    assert translated(teacher, model := Scripted({}), texts, tmp_path) == whole
    assert model.seen == texts[:2]


@pytest.mark.filterwarnings("ignore:What .* writes")
def test_a_teacher_of_several_directions_is_asked_for_each(teacher, tmp_path):
    model = Teacher(teacher)
    model.directions = offering([("en", "fr"), ("de", "en"), ("en", "de")])
    model.open = lambda: Scripted({})
    inputs = Inputs([ParallelCorpus.from_pairs(PAIRS[:3], languages=("en", "de"))], teacher=model)
    cleaned = read_and_clean(inputs, 0, tmp_path, CorpusLanguages((("en", "de"),), (), both_ways=True))
    assert [[pair[:2] for pair in spool.drain()] for spool in list(cleaned.corpora.values())[2:]] == [
        [(pair[side], f"{language}: {pair[side]}") for pair in PAIRS[:3]]
        for side, language in enumerate(("de", "en"))
    ]


@pytest.mark.parametrize(
    ("given", "languages", "message"),
    [
        ({"back_translate": "text.txt"}, None, "go together"),
        ({"monolingual": "text.txt"}, None, "for a teacher"),
        ({"back_translate": "text.txt", "reverse": 1}, ("en", "de"), "must translate de to en .* en to de"),
        ({"teacher": 1}, ("en", "fr"), "must translate en to fr"),
        ({"teacher": 1, "monolingual": "pairs.tsv"}, None, "is a corpus or a table"),
        ({"teacher": 1, "monolingual": "empty.txt"}, None, "is empty"),
        ({"teacher": 1, "monolingual": "text.txt", "weights": [1]}, None, r"each monolingual file \(2\)"),
        ({"teacher": 1, "monolingual": "absent.txt"}, None, "absent.txt does not exist"),
        ({"teacher": 1, "monolingual": "."}, None, "is a folder"),
        ({"teacher": 1, "monolingual": [PAIRS[0]]}, None, "monolingual must be the path of a file"),
        ({"teacher": "missing"}, None, "There is no folder"),
    ],
)
def test_a_mistake_is_named_before_anything_is_translated(
    teacher, tmp_path, monkeypatch, given, languages, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Teacher, "open", lambda self: pytest.fail("translated first"))
    write_lines(tmp_path / "text.txt", ["One line.", "Another."])
    write_lines(tmp_path / "empty.txt", ["", " "])
    write_lines(tmp_path / "pairs.tsv", map("\t".join, PAIRS))
    given = {name: teacher if value == 1 else value for name, value in given.items()}
    with pytest.raises(UserError, match=message):
        keras_transformer.train(
            ParallelCorpus.from_pairs(PAIRS, languages=languages), "out", **given, **SIZES
        )
