"""The tokenizer files of Hugging Face's BERT checkpoints."""

from typing import Any

from keras_transformer.bert.vocabulary import MARKS, read_pieces
from keras_transformer.errors import UserError
from keras_transformer.pretrained.checkpoint import Checkpoint

_SETTINGS = {
    "do_lower_case": "lower_case",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "split_chinese",
}
_CLASSES = ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer")  # three names for one tokenizer


def read_tokenizer(checkpoint: Checkpoint) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The pieces and the text settings. A tokenizer that ours would not equal is refused."""

    def unsupported(what: str) -> UserError:
        return UserError(f"The tokenizer of {checkpoint.name} is not supported: {what}.")

    options = checkpoint.optional_json("tokenizer_config.json")
    whole = checkpoint.optional_json("tokenizer.json")
    kind = str(options.get("tokenizer_class") or checkpoint.config.get("tokenizer_class") or _CLASSES[0])
    if kind.removesuffix("Fast") not in _CLASSES:
        raise unsupported(f"it is a {kind}, not BERT's WordPiece")
    if options.get("do_basic_tokenize") is False:
        raise unsupported("it has do_basic_tokenize turned off")
    try:
        described = [*whole.get("added_tokens", []), *options.get("added_tokens_decoder", {}).values()]
        added = {token["content"] for token in described}
        ids = dict(whole["model"]["vocab"]) if whole else {}
        pieces = tuple(sorted(ids, key=ids.__getitem__))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise unsupported(f"its JSON files are not laid out as BERT's are ({error!r})") from None
    if extra := sorted({*added, *checkpoint.optional_json("added_tokens.json")} - set(MARKS)):
        raise unsupported(f"it has added tokens, such as {extra[0]}")

    if not whole:
        pieces = read_pieces(checkpoint.file("vocab.txt"))
    elif [ids[piece] for piece in pieces] != list(range(len(pieces))):
        # A piece that vocab.txt lists twice leaves a gap here.
        if (path := checkpoint.optional_file("vocab.txt")) is None:
            raise unsupported("the ids in tokenizer.json have gaps")
        pieces = read_pieces(path)
    return pieces, {ours: options[theirs] for theirs, ours in _SETTINGS.items() if theirs in options}
