"""T5 (Raffel et al. 2020): pre-norm with RMS normalisation, relative positions, no biases."""

from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.weights import named_weights
from keras_transformer.pretrained.mapping import load_transformer, take_tied
from keras_transformer.pretrained.published import PublishedModel
from keras_transformer.store import Bundle
from keras_transformer.text.tokenizer import PublishedTokenizer

# T5 calls a layer a block, and numbers the sub-layers in it.
_LAYER = r"(\w+)\.layers\.(\d+)"
_LAYER_NAMES = {
    rf"{_LAYER}\.self_attention\.([qkvo])[a-z]+_dense": r"\1.block.\2.layer.0.SelfAttention.\3",
    rf"{_LAYER}\.self_attention_residual\.norm": r"\1.block.\2.layer.0.layer_norm",
    rf"{_LAYER}\.cross_attention\.([qkvo])[a-z]+_dense": r"\1.block.\2.layer.1.EncDecAttention.\3",
    rf"{_LAYER}\.cross_attention_residual\.norm": r"\1.block.\2.layer.1.layer_norm",
    r"encoder\.layers\.(\d+)\.feed_forward\.([io])[a-z]+": r"encoder.block.\1.layer.1.DenseReluDense.w\2",
    r"decoder\.layers\.(\d+)\.feed_forward\.([io])[a-z]+": r"decoder.block.\1.layer.2.DenseReluDense.w\2",
    r"encoder\.layers\.(\d+)\.feed_forward_residual\.norm": r"encoder.block.\1.layer.1.layer_norm",
    r"decoder\.layers\.(\d+)\.feed_forward_residual\.norm": r"decoder.block.\1.layer.2.layer_norm",
    r"(\w+)\.final_norm": r"\1.final_layer_norm",
    r"(\w+)\.relative_bias": r"\1.block.0.layer.0.SelfAttention.relative_attention_bias",
}
_TIED_LAYERS = ("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head")


def read_t5(published: PublishedModel) -> Bundle:
    config = _config(published)
    content, pieces = published.sentencepiece_model("spiece.model")
    vocabulary = [pieces.id_to_piece(index) for index in range(len(pieces))]
    marks = [index for index in range(len(pieces)) if pieces.is_control(index)]
    tokenizer = PublishedTokenizer.of(content, vocabulary, pieces.unk_id(), marks)

    tensors = published.tensors()
    # The first T5 checkpoints hold this table, which T5 itself never reads.
    tensors.ignore(r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight")
    # T5 scales neither its embeddings nor its attention scores, but divides its output by sqrt(d_model).
    # That is the paper's model, with the first two factors folded into the weights.
    table = take_tied(tensors, [f"{name}.weight" for name in _TIED_LAYERS]) * config.d_model**-0.5
    model = load_transformer(config, tensors, _LAYER_NAMES, {"embedding.table": table})
    for name, weight in named_weights(model).items():
        if name.endswith("query_dense.kernel"):
            weight.assign(weight * config.head_widths(config.d_model)[0] ** 0.5)
    return Bundle(model, tokenizer, tokenizer, {"beam_size": 4, "length_penalty": 1.0})


def _config(published: PublishedModel) -> TransformerConfig:
    theirs = published.config
    published.supported("feed_forward_proj", "relu")  # not T5 1.1, FLAN-T5 or mT5
    for name in ("tie_word_embeddings", "scale_decoder_outputs"):
        published.supported(name, True)
    dropout, pad_id = theirs.get("dropout_rate", 0.1), theirs.get("pad_token_id", 0)
    return TransformerConfig(
        **{name: published.required(name) for name in ("vocab_size", "num_layers", "d_model", "d_ff")},
        num_decoder_layers=theirs.get("num_decoder_layers"),
        num_heads=published.required("num_heads"),
        d_k=published.required("d_kv"),
        d_v=theirs["d_kv"],
        dropout=dropout,
        attention_dropout=dropout,
        activation_dropout=dropout,
        norm="pre",
        rms_norm=True,
        norm_epsilon=theirs.get("layer_norm_epsilon", 1e-6),
        use_bias=False,
        positions="relative",
        relative_buckets=theirs.get("relative_attention_num_buckets", 32),
        max_distance=theirs.get("relative_attention_max_distance", 128),
        pad_id=pad_id,
        bos_id=theirs.get("decoder_start_token_id") or pad_id,
        eos_id=theirs.get("eos_token_id", 1),
    )
