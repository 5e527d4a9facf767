import string

import numpy as np

from keras_transformer import Bert
from tests.model.support import randomise

WORDS = "the a dog cat bird runs sleeps sings good bad very und σοφοσ 你".split()  # noqa: SIM905
# Padding is not 0, so that code which assumes so fails.
PIECES = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", *WORDS, *"A.,[]$é", *string.ascii_lowercase[1:]]
PIECES += [f"##{letter}" for letter in string.ascii_lowercase]
TEXTS = ["The dog runs.", "a [MASK] sings, very very good", "", "Cats"]
SECONDS = ["A cat sleeps.", "bad", "the bird", ""]


def small_bert(**overrides):
    """With every weight random: a zero bias or a gamma of one would hide a mistake."""
    sizes = {"num_layers": 1, "d_model": 8, "d_ff": 12, "num_heads": 2, "max_positions": 32}
    bert = Bert(PIECES, **{**sizes, "dropout": 0.0, "attention_dropout": 0.0, "seed": 0, **overrides})
    randomise(bert)
    return bert


def publish(folder, architecture="BertForPreTraining", spread=0.4, **overrides):
    """A small random model of transformers, which is saved in `folder` with its tokenizer."""
    import torch
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(
        **{"vocab_size": len(PIECES), "pad_token_id": None, **sizes, **overrides}
    )
    torch.manual_seed(0)
    model = getattr(transformers, architecture)(config).eval()
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, float(name.endswith("LayerNorm.weight")), spread)
    model.save_pretrained(folder)
    their_tokenizer().save_pretrained(folder)
    return model


def their_tokenizer(**options):
    import transformers

    return transformers.BertTokenizer({piece: index for index, piece in enumerate(PIECES)}, **options)


def assert_close(found, wanted, tolerance=1e-5):
    wanted = wanted.detach().numpy() if hasattr(wanted, "detach") else wanted
    np.testing.assert_allclose(found, wanted, atol=tolerance, rtol=0)
