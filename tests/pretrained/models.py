"""Small checkpoints that `transformers` writes, around the real OPUS-MT tokenizers or ones made here."""

import io
import json
import shutil

import numpy as np
import sentencepiece
import torch
import transformers

from keras_transformer.data.generated import generated_pairs
from tests.support import DATA

PAIRS = generated_pairs(300)
OPUS = DATA / "opus-mt-configs"
SIZES = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 1}
SIZES |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("ffn_dim", 24), ("attention_heads", 2))
}


def unigram(texts, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=100, minloglevel=2, **options
    )
    return model.getvalue()


def saved(model, folder):
    """With every weight random: a zero bias or a gamma of one would hide a mistake."""
    torch.manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if "embed_positions" not in name:
                tensor.normal_(float("norm.weight" in name), 0.3)
    model.save_pretrained(folder)
    return model.eval()


def t5(folder, **overrides):
    sizes = {"vocab_size": 110, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 2, "num_layers": 2}
    sizes["task_specific_params"] = {
        f"translation_en_to_{code}": {"prefix": f"translate English to {name}: "}
        for code, name in (("de", "German"), ("fr", "French"), ("ro", "Romanian"))
    }
    config = transformers.T5Config(
        **{**sizes, "num_decoder_layers": 3, "decoder_start_token_id": 0, **overrides}
    )
    model = saved(transformers.T5ForConditionalGeneration(config), folder)
    texts = [text for pair in PAIRS for text in pair]
    (folder / "spiece.model").write_bytes(unigram(texts, pad_id=0, eos_id=1, unk_id=2, bos_id=-1))
    return model


def real_marian(folder, name):
    shutil.copytree(OPUS / name, folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    config = json.loads((folder / "config.json").read_text())
    config.pop("num_hidden_layers")  # another name for encoder_layers
    model = saved(transformers.MarianMTModel(transformers.MarianConfig(**config | SIZES)), folder / "made")
    (folder / "made/model.safetensors").rename(folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | SIZES))
    return model


def marian(folder, separate=False, language_tokens=()):
    folder.mkdir(exist_ok=True)
    pieces = []
    for name, texts in zip(("source", "target"), zip(*PAIRS, strict=True), strict=True):
        (folder / f"{name}.spm").write_bytes(unigram(texts))
        processor = sentencepiece.SentencePieceProcessor(model_file=str(folder / f"{name}.spm"))
        pieces.append(processor.id_to_piece(list(range(3, len(processor)))))
    lists = (
        {"vocab.json": pieces[0], "target_vocab.json": pieces[1]}
        if separate
        else {"vocab.json": {*pieces[0], *pieces[1]}}
    )
    for name, held in lists.items():
        vocabulary = ["<unk>", "</s>", *sorted(held), *language_tokens, "<pad>"]
        (folder / name).write_text(json.dumps({piece: index for index, piece in enumerate(vocabulary)}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"separate_vocabs": separate}))
    last = len(vocabulary) - 1
    ids = {"vocab_size": last + 1, "pad_token_id": last, "decoder_start_token_id": last, "eos_token_id": 1}
    config = transformers.MarianConfig(
        **SIZES, **ids, scale_embedding=True, share_encoder_decoder_embeddings=not separate
    )
    return saved(transformers.MarianMTModel(config), folder)


def logits_of_both(ours, theirs, length=9):
    config, rng = ours.config, np.random.default_rng(0)
    source, target = rng.integers(3, 90, (2, 2, length))
    source[1, 4:], target[:, 0] = config.pad_id, config.bos_id
    with torch.no_grad():
        mask = torch.tensor(source != config.pad_id)
        wanted = theirs(torch.tensor(source), mask, decoder_input_ids=torch.tensor(target)).logits
    return ours((source, target)).numpy(), wanted.numpy()
