"""`Translator.attention`, and the command."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image

from keras_transformer import Tokenizer, Transformer, TransformerConfig, Translator
from keras_transformer.errors import UserError
from keras_transformer.layers import MultiHeadAttention
from keras_transformer.text.tokenizer import labels
from tests.pretrained import models
from tests.support import command, python

TEXT, TARGET = "She has counted two birds.", "Sie hat zwei Vögel gezählt."


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train(models.PAIRS, 400)


def untrained(tokenizer, attention=None, **overrides):
    sizes = {"num_layers": 1, "d_model": 8, "d_ff": 8, "num_heads": 2, "vocab_size": tokenizer.vocab_size}
    return Translator(Transformer(TransformerConfig(**sizes, **overrides), attention=attention), tokenizer)


@pytest.mark.parametrize("family", ["t5", "marian"])
def test_weights_agree_with_transformers(tmp_path, family):
    prefix = "translate English to German: " if family == "t5" else ""
    theirs = models.t5(tmp_path / "in") if family == "t5" else models.marian(tmp_path / "in", separate=True)
    Translator.from_pretrained(tmp_path / "in", prefix).save(tmp_path / "ours")
    ours = Translator.load(tmp_path / "ours")
    found = ours.attention(TEXT, TARGET)

    config = theirs.config
    source = [*ours.tokenizer.encode([prefix + TEXT])[0], config.eos_token_id]
    shifted = [config.decoder_start_token_id, *ours.target_tokenizer.encode([TARGET])[0]]
    theirs = type(theirs).from_pretrained(tmp_path / "in", attn_implementation="eager")
    with torch.no_grad():
        wanted = theirs(
            torch.tensor([source]), decoder_input_ids=torch.tensor([shifted]), output_attentions=True
        )
    for name in ("encoder", "decoder", "cross"):
        assert_allclose(getattr(found, name), torch.cat(wanted[f"{name}_attentions"]), atol=1e-4)
    assert found.source == tuple(ours.tokenizer.piece_names[piece] for piece in source)
    assert "".join(found.target) == f" {TARGET}</s>".replace(" ", "▁")
    assert found.decoder_input == ("<s>", *found.target[:-1])
    assert "<unk>" in labels(ours.tokenizer, ours.tokenizer.encode(["한"])[0])


def test_rows_are_the_pieces_that_the_search_chose(tokenizer):
    """This model can only write "i", and so writes it as bytes, which no tokenizer would."""
    ours = untrained(tokenizer, output_bias=True)
    bias = np.zeros(tokenizer.vocab_size, "float32")
    bias[tokenizer.piece_names.index("<0x69>")] = 100
    ours.model.output_bias.assign(bias)
    found = ours.attention("two")
    assert found.truncated
    assert found.target == (*found.translation, "</s>")
    assert set(found.translation) == {"i"}
    assert ours.attention("two", found.translation).target != found.target

    ours.model.output_bias.assign(np.roll(bias, 1))
    assert set(ours.attention("two").translation) == {"j"}


def test_a_trained_model_shows_its_own_translation(translator):
    found = translator.attention(TEXT)
    assert [found.translation] == translator.translate([TEXT])
    assert not found.truncated
    assert found.cross.shape == (1, 4, len(found.target), len(found.source))
    assert_allclose(found.cross.sum(axis=-1), 1, atol=1e-5)
    assert not np.triu(found.decoder, 1).any()


def test_a_window_shows_as_a_band(tokenizer):
    found = untrained(tokenizer, window=2).attention("$" * 20, "zwei")
    distances = np.abs(np.subtract.outer(range(22), range(22)))
    assert np.array_equal(found.encoder[0, 0] > 0, distances <= 2)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("한é", ["한 1/3", "한 2/3", "한 3/3", "é 1/2", "é 2/2"]),
        ("😀", [f"😀 {part}/4" for part in (1, 2, 3, 4)]),
        ("$\t<", ["$", "<U+0009>", "<"]),
        ("\u202e", [f"<U+202E> {part}/3" for part in (1, 2, 3)]),
        ("\u093f", [f"◌\u093f {part}/3" for part in (1, 2, 3)]),
    ],
)
def test_bytes_are_labelled_with_their_character(tokenizer, text, wanted):
    assert labels(tokenizer, tokenizer.encode([text])[0]) == ["▁", *wanted]


def test_half_a_character_is_labelled_with_its_bytes(tokenizer):
    space, *three = tokenizer.encode(["한"])[0]
    assert labels(tokenizer, [*three[:2], *three, space])[:3] == ["<0xED>", "<0x95>", "한 1/3"]


def test_what_cannot_be_shown_is_refused(tokenizer):
    ours = untrained(tokenizer)
    assert ours.attention("$" * 99, "$" * 149).cross.shape == (1, 2, 151, 101)
    for arguments, message in [
        (["$" * 100], "text has 101 pieces.* at most 100"),
        (["two", "$" * 150], "target has 151 pieces.* at most 150"),
        ([" \n"], "text is blank"),
        (["\ufeff"], "text holds nothing"),
        (["two", ""], "target is blank"),
        ([["two"]], "one string"),
    ]:
        with pytest.raises(UserError, match=message):
            ours.attention(*arguments)
    with pytest.raises(UserError, match="at most 7"):
        untrained(tokenizer, positions="learned", max_positions=8).attention("$" * 7)


def test_an_attention_without_weights_is_named(tokenizer):
    class Fused(MultiHeadAttention):
        def attend(self, *args, **kwargs):
            return super().attend(*args, **kwargs)[0], None

    with pytest.raises(UserError, match=r"Fused\.attend does not return weights"):
        untrained(tokenizer, Fused).attention("two", "zwei")


def test_the_command_draws(tokenizer, tmp_path):
    untrained(tokenizer).save(tmp_path / "model")
    arguments = "attention", tmp_path / "model", "$two$ 한", "--target", "zwei", "-o", tmp_path / "a.PNG"
    done = command(*arguments, MPL_IGNORE_SYSTEM_FONTS=1, MPLCONFIGDIR=tmp_path / "matplotlib")
    assert "\nwarning: No font on this machine has 한" in done.stderr
    assert done.stdout == ""
    with Image.open(tmp_path / "a.PNG") as picture:
        assert picture.format == "PNG"


@pytest.mark.parametrize(
    ("text", "output", "message"),
    [
        ("two", "a.pdf", "End it in .html or .png"),
        ("two", "missing/a.html", "does not exist"),
        ("two", ".", "is a folder"),
        ("two " * 501, "a.html", "2,004 characters"),
    ],
    ids=["format", "parent", "folder", "length"],
)
def test_the_command_refuses_before_it_imports_keras(tmp_path, text, output, message):
    script = "import sys; sys.modules['keras'] = None; from keras_transformer.cli.main import main; main()"
    done = python("-c", script, "attention", "model", text, "-o", output, status=1, cwd=tmp_path)
    assert done.stderr.startswith("error: ")
    assert message in done.stderr
    assert not list(tmp_path.iterdir())
