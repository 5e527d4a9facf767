"""Small checkpoints of the multilingual families, and `transformers` as the judge of an imported one."""

import json
import shutil
from typing import Any, NamedTuple

import huggingface_hub
import numpy as np
import sentencepiece
import torch
import transformers
from numpy.testing import assert_allclose
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB_CODES

from keras_transformer import Translator
from tests.pretrained import models
from tests.support import unavailable

TEXTS = [text for pair in models.PAIRS for text in pair]
SPM = "sentencepiece.bpe.model"
MADLAD_PIECES = ["<2de>", "<2en>", "<2fr>", "<2fr_CA>", "<2zh>", "<2zh_Hant>", "<2Latn>", "<2translate>"]


def downloaded(name, file="config.json"):
    try:
        return huggingface_hub.hf_hub_download(name, file)
    except OSError as error:
        unavailable(f"needs Hugging Face: {error}")


def edit(path, **changes):
    """Changes a JSON file. None removes a setting."""
    content = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({name: value for name, value in content.items() if value is not None}))


def later_t5(folder, kind="T5", **overrides):
    """As T5 1.1 is published: gated, and with an output layer of its own."""
    sizes = {"vocab_size": 110, "d_model": 16, "d_kv": 5, "d_ff": 24, "num_heads": 2, "num_layers": 2}
    settings = {**sizes, "feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0, **overrides}
    config = getattr(transformers, f"{kind}Config")(**settings, tie_word_embeddings=False)
    model = getattr(transformers, f"{kind}ForConditionalGeneration")(config)
    model.lm_head.weight = torch.nn.Parameter(model.shared.weight.clone())
    models.saved(model, folder)
    (folder / "spiece.model").write_bytes(models.unigram(TEXTS, pad_id=0, eos_id=1, unk_id=2, bos_id=-1))
    return model


def madlad(folder):
    model = later_t5(folder, pad_token_id=1, eos_token_id=2)
    (folder / "spiece.model").write_bytes(models.unigram(TEXTS, user_defined_symbols=MADLAD_PIECES))
    edit(folder / "tokenizer_config.json", pad_token="<s>", extra_ids=0)
    return model


def m2m(folder):
    config = transformers.M2M100Config(**models.SIZES, vocab_size=209)
    model = models.saved(transformers.M2M100ForConditionalGeneration(config), folder)
    (folder / SPM).write_bytes(models.unigram(TEXTS))
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(folder / SPM)).id_to_piece([*range(3, 100)])
    vocabulary = ["<s>", "<pad>", "</s>", "<unk>", *sorted(pieces)]
    (folder / "vocab.json").write_text(json.dumps({piece: index for index, piece in enumerate(vocabulary)}))
    edit(folder / "tokenizer_config.json", tokenizer_class="M2M100Tokenizer")
    return model


def nllb(folder):
    config = transformers.M2M100Config(**models.SIZES, vocab_size=306)
    model = models.saved(transformers.M2M100ForConditionalGeneration(config), folder)
    (folder / SPM).write_bytes(models.unigram(TEXTS, model_type="bpe"))
    edit(
        folder / "tokenizer_config.json",
        tokenizer_class="NllbTokenizer",
        additional_special_tokens=NLLB_CODES,
    )
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    return model


def mbart(folder, real_tokenizer=False):
    """The real mBART-50 has XLM-R's SentencePiece model."""
    size = 250054 if real_tokenizer else 154
    settings = {"scale_embedding": True, "decoder_start_token_id": 2, "max_position_embeddings": 60}
    config = transformers.MBartConfig(**models.SIZES, vocab_size=size, **settings)
    model = models.saved(transformers.MBartForConditionalGeneration(config), folder)
    if real_tokenizer:
        shutil.copyfile(downloaded("FacebookAI/xlm-roberta-base", SPM), folder / SPM)
    else:
        (folder / SPM).write_bytes(models.unigram(TEXTS))
    edit(folder / "tokenizer_config.json", tokenizer_class="MBart50Tokenizer")
    return model


class Case(NamedTuple):
    """What we are given, and the ids that `transformers` makes of the same."""

    text: str
    target: str
    source_ids: list[int]
    forced: list[int]  # the decoder's input after its start mark
    target_ids: list[int]  # with the end mark


def score(theirs: Any, case: Case) -> float:
    inputs = [theirs.config.decoder_start_token_id, *case.forced, *case.target_ids[:-1]]
    with torch.no_grad():
        logits = theirs(torch.tensor([case.source_ids]), decoder_input_ids=torch.tensor([inputs])).logits
    log_probs = logits[0, len(case.forced) :].log_softmax(-1)
    return float(log_probs[range(len(case.target_ids)), case.target_ids].sum())


def assert_agrees(folder, theirs: Any, reference: Any, cases: list[Case], length: int = 8) -> None:
    """Logits, and on both engines the greedy output and the score, which any wrong input id would change."""
    ours = Translator.load(folder)
    config = ours.model.config
    assert_allclose(*models.logits_of_both(ours.model, theirs), atol=1e-3)
    banned = ours.target_tokenizer.never_chosen(config.output_size)
    banned[config.eos_id] = False
    greedy, scores = [], [score(theirs, case) for case in cases]
    for case in cases:
        source, start = torch.tensor([case.source_ids]), [theirs.config.decoder_start_token_id, *case.forced]
        settings = transformers.GenerationConfig(
            max_new_tokens=length, suppress_tokens=np.flatnonzero(banned).tolist(), eos_token_id=config.eos_id
        )
        settings.decoder_start_token_id = start[0]
        theirs.generation_config = settings
        written = theirs.generate(source, decoder_input_ids=torch.tensor([start]))[0, len(start) :]
        greedy.append(reference.decode(written, skip_special_tokens=True).split())
    texts, targets = [case.text for case in cases], [case.target for case in cases]
    for translator in (ours, Translator.load(folder, engine="onnx")):
        found = translator.search(texts, beam_size=1, max_length=length, protect=False)
        assert [one.text.split() for one in found] == greedy
        assert_allclose([one.log_probability for one in translator.score(texts, targets)], scores, atol=2e-3)
