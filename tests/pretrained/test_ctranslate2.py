import ctranslate2
import pytest
import sentencepiece

from keras_transformer import Translator
from keras_transformer.errors import UserError
from keras_transformer.export import ctranslate2_model
from keras_transformer.export.ctranslate2_model import export_ctranslate2
from tests.model.support import NearbyAttention, small_model
from tests.pretrained import models
from tests.support import command, lines


def greedy(version, texts):
    """As the manual says to."""
    source, target = (
        sentencepiece.SentencePieceProcessor(model_file=str(version / f"{side}.spm"))
        for side in ("source", "target")
    )
    found = ctranslate2.Translator(str(version)).translate_batch(
        source.encode(texts, out_type=str), beam_size=1
    )
    return [target.decode(one.hypotheses[0]) for one in found]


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
        model = small_model(vocab_size=400, gated=True, tie_embeddings=False, activation="silu")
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
    ("options", "message"),
    [
        ({"attention": NearbyAttention}, "NearbyAttention"),
        ({"d_v": 3}, "d_v"),
        ({"window": 2}, "window"),
        ({"norm": "absent"}, "normalisation"),
        ({"positions": "rotary"}, "rotary"),
        ({"num_key_value_heads": 1}, "num_key_value_heads"),
        ({"activation": "tanh"}, "activation tanh"),
    ],
)
def test_what_it_cannot_run_is_refused(translator, tmp_path, options, message):
    bundle = Translator(small_model(vocab_size=400, **options), translator.tokenizer).bundle
    with pytest.raises(UserError, match=message):
        export_ctranslate2(bundle, tmp_path, "float32")
