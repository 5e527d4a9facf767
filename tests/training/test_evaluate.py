import json

import pytest
import sacrebleu

from keras_transformer import Translator
from keras_transformer.evaluation.scores import bleu_metric, compare
from keras_transformer.server.app import Server
from tests.model.support import small_model
from tests.support import command, lines, write_pairs


@pytest.fixture
def test_set(trained):
    return ["--source", trained / "test.en", "--target", trained / "test.de"]


def test_it_learned_and_scores_are_sacrebleus_with_nothing_dropped(trained, translator, tmp_path):
    sources, references = [*lines(trained / "test.en"), ""], [*lines(trained / "test.de"), "Nichts."]
    corpus = write_pairs(tmp_path / "test", zip(sources, references, strict=True))
    found = json.loads(
        command("evaluate", trained / "model", *corpus, "--json", "--against", trained / "export").stdout
    )
    translations = translator.translate(sources)
    assert 90 < found["bleu"] == pytest.approx(sacrebleu.corpus_bleu(translations, [references]).score)
    assert found["chrf"] == pytest.approx(sacrebleu.corpus_chrf(translations, [references]).score)
    assert "case:mixed" in found["signature"]
    assert found["sentences"] == 101
    assert [found["comparison"][name] for name in ("go", "bleu_change", "p_value")] == [True, 0, 1]


def test_a_worse_model_is_a_no_go_against_the_live_one(trained, translator, test_set, tmp_path):
    Translator(small_model(vocab_size=400), translator.tokenizer).save(tmp_path)
    with Server("live", trained / "export") as server:
        against = ["--against", f"{server.address}/live", "--max-drop", 1]
        report = command("evaluate", tmp_path, *test_set, *against, status=3).stdout
    assert "NO-GO" in report
    assert report.count("reference:") == 5


def test_the_verdict_follows_the_drop_and_the_worst_come_first():
    references = [f"the number is {n} and no other" for n in range(200)]
    worse = ["wrong", "the number is 1 and no", *references[2:]]
    pairs, bleu = [("", reference) for reference in references], bleu_metric("en", references)
    assert compare(pairs, worse, references, bleu, 1.0).go
    verdict = compare(pairs, worse, references, bleu, 0.1)
    assert not verdict.go
    assert [regression.line for regression in verdict.regressions] == [1, 2]
    assert (
        verdict.p_value > 0.05 > compare(pairs, ["wrong"] * 50 + references[50:], references, bleu, 0).p_value
    )


@pytest.mark.parametrize(
    ("language", "text", "tokenizer"),
    [
        ("de", "Hund", "13a"),
        ("zh-CN", "狗", "zh"),
        ("ko", "개", "char"),
        (None, "犬が走る", "char"),
        (None, "狗", "zh"),
    ],
)
def test_the_tokeniser_suits_the_target(language, text, tokenizer):
    assert bleu_metric(language, [text]).tokenizer_signature == tokenizer


def test_score_prints_one_figure_a_pair(trained, translator, test_set):
    printed = command("score", trained / "model", *test_set).stdout.split()
    wanted = translator.score(lines(trained / "test.en"), lines(trained / "test.de"))
    assert list(map(float, printed)) == pytest.approx([one.log_probability for one in wanted], abs=1e-3)
