import json
from functools import partial

import ctranslate2
import pytest
import sentencepiece
import tokenizers
import transformers

from keras_transformer import Translator
from keras_transformer.errors import UserError
from keras_transformer.export import ctranslate2_model
from keras_transformer.export.ctranslate2_model import export_ctranslate2
from keras_transformer.text.tokenizer import PublishedTokenizer
from tests.decoding.multilingual import multilingual
from tests.model.support import NearbyAttention, small_model
from tests.pretrained import families, models
from tests.support import command, lines

pytestmark = pytest.mark.filterwarnings("ignore::keras_transformer.errors.Adapted")


def greedy(version, texts, direction="default", length=256):
    """As the manual says to."""
    ask = json.loads((version / "directions.json").read_bytes())[direction]
    if (version / "source.spm").exists():
        source, target = (
            sentencepiece.SentencePieceProcessor(model_file=str(version / f"{side}.spm"))
            for side in ("source", "target")
        )
        encode, decode = partial(source.encode, out_type=str), target.decode
    else:
        pairs = tokenizers.ByteLevelBPETokenizer(
            *(f"{version}/source.{n}" for n in ("vocab.json", "merges.txt"))
        )
        encode, decode = lambda text: pairs.encode(text).tokens, pairs.decoder.decode
    skipped = len(ask["target_prefix"])
    found = ctranslate2.Translator(str(version)).translate_batch(
        [ask["source_prefix"] + encode(ask["text_prefix"] + text) for text in texts],
        target_prefix=[ask["target_prefix"]] * len(texts),
        beam_size=1,
        max_decoding_length=skipped + length,
    )
    return [decode(one.hypotheses[0][skipped:]).replace("▁", " ").strip() for one in found]


def bart(folder):
    config = transformers.BartConfig(**models.SIZES, vocab_size=360, max_position_embeddings=80)
    model = transformers.BartForConditionalGeneration(config)
    model.generation_config.forced_bos_token_id = 0
    models.saved(model, folder)
    pairs = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    pairs.train_from_iterator(families.TEXTS, 360, show_progress=False, special_tokens=special)
    pairs.save_model(str(folder))


def test_a_trained_model_translates_the_same(trained, translator, tmp_path):
    texts = lines(trained / "test.en")
    wanted = translator.translate(texts, beam_size=1)
    exact = export_ctranslate2(translator.bundle, tmp_path, "float32")
    assert greedy(exact, texts) == wanted
    printed = command(
        "export", trained / "model", tmp_path, "--format", "ctranslate2", "--quantization", "int8"
    )
    assert printed.stdout == f"{tmp_path / '2'}\n"
    assert (tmp_path / "2/model.bin").stat().st_size < (exact / "model.bin").stat().st_size * 0.9
    assert sum(map(str.__eq__, greedy(tmp_path / "2", texts), wanted)) >= 95
    with pytest.raises(UserError, match="another format"):
        translator.export(tmp_path)


@pytest.mark.parametrize("family", ["t5", "marian", "own", "recent"])
def test_every_family_passes_the_comparison_and_a_misplaced_tensor_does_not(
    family, translator, tmp_path, monkeypatch
):
    if family == "own":
        model = small_model(vocab_size=400, positions="learned", max_positions=20, use_bias=False)
        bundle = Translator(model, translator.tokenizer).bundle
    elif family == "recent":
        options = {"gated": True, "tie_embeddings": False, "activation": "silu", "positions": "rotary"}
        model = small_model(vocab_size=400, d_k=8, d_v=8, rotary_base=7, **options)
        bundle = Translator(model, translator.tokenizer).bundle
    else:
        getattr(models, family)(tmp_path / family)
        bundle = Translator.from_pretrained(tmp_path / family, "say: ").bundle
    assert (export_ctranslate2(bundle, tmp_path / "good", "float32") / "model.bin").exists()

    linear = ctranslate2_model._linear
    monkeypatch.setattr(ctranslate2_model, "_linear", lambda spec, layers: linear(spec, layers[::-1]))
    with pytest.raises(UserError, match="nothing was written"):
        export_ctranslate2(bundle, tmp_path / "bad", "float32")
    assert not list((tmp_path / "bad").iterdir())


@pytest.mark.parametrize(
    ("make", "prefix", "directions"),
    [
        (families.later_t5, "", ["default"]),
        (families.madlad, "", ["en:de", "en:fr"]),
        (bart, "", ["default"]),
        (families.mbart, "", ["en:de", "fr:en"]),
        (families.nllb, "", ["en:de", "fr:en"]),
        (partial(models.marian, language_tokens=[">>deu<<", ">>nld<<"]), ">>nld<< ", ["default"]),
    ],
)
def test_each_direction_of_an_imported_model_translates_the_same(
    make, prefix, directions, tmp_path, capfd, monkeypatch
):
    # CTranslate2 never writes the unknown piece.
    monkeypatch.setattr(PublishedTokenizer, "never_chosen", PublishedTokenizer.never_written)
    make(tmp_path / "theirs")
    Translator.from_pretrained(tmp_path / "theirs", prefix).save(tmp_path / "ours")
    ours, texts = (
        Translator.load(tmp_path / "ours", engine="onnx"),
        sorted(set(families.TEXTS), key=lambda text: (len(text), text))[:8],
    )
    version = export_ctranslate2(ours.bundle, tmp_path / "export", "float32")
    assert ("directions.json says" in capfd.readouterr().err) == (make is not families.later_t5)
    for direction in directions:
        tag = "" if direction == "default" else f">>{direction}<< "
        options = {"beam_size": 1, "max_length": 6, "protect": False, "split": False}
        wanted = ours.translate([tag + text for text in texts], **options)
        assert list(map(str.split, greedy(version, texts, direction, 6))) == list(map(str.split, wanted))


def test_a_target_mark_costs_a_beam_nothing_although_it_is_never_written(tmp_path):
    families.mbart(tmp_path / "theirs")
    version = export_ctranslate2(
        Translator.from_pretrained(tmp_path / "theirs").bundle, tmp_path / "v", "float32"
    )
    engine, source = ctranslate2.Translator(str(version)), [["en_XX", "▁and"]]
    [found] = engine.translate_batch(
        source, [["de_DE"]], beam_size=4, max_decoding_length=6, length_penalty=0, return_scores=True
    )
    [scored] = engine.score_batch(source, found.hypotheses)
    assert found.scores[0] == pytest.approx(sum(scored.log_probs[1:6]), abs=1e-3)


def test_each_direction_of_a_trained_model_translates_the_same(trained, translator, tmp_path):
    several, texts = multilingual(translator), lines(trained / "test.en")[:20]
    version = export_ctranslate2(several.bundle, tmp_path / "export", "float32")
    listed = json.loads((version / "directions.json").read_bytes())
    assert list(listed) == ["default", *map(":".join, several.directions)]
    several.save(tmp_path / "model")
    ours = Translator.load(tmp_path / "model", engine="onnx")
    for direction in ("en:de", "de:fr", "de:zh-hant"):
        tagged = [f">>{direction}<< {text}" for text in texts]
        wanted = ours.translate(tagged, beam_size=1, max_length=30, split=False)
        assert greedy(version, texts, direction, 30) == wanted


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention": NearbyAttention}, "NearbyAttention"),
        ({"d_v": 3}, "d_v"),
        ({"window": 2}, "window"),
        ({"norm": "absent"}, "normalisation"),
        ({"num_key_value_heads": 1}, "num_key_value_heads"),
        ({"activation": "tanh"}, "activation tanh"),
    ],
)
def test_what_it_cannot_run_is_refused(translator, tmp_path, options, message):
    bundle = Translator(small_model(vocab_size=400, **options), translator.tokenizer).bundle
    with pytest.raises(UserError, match=message):
        export_ctranslate2(bundle, tmp_path, "float32")
