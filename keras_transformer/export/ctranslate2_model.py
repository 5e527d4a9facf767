"""A numbered CTranslate2 version, compared with its source before it is written."""

from importlib.util import find_spec
from pathlib import Path

import keras
import numpy as np

from keras_transformer import artifacts, atomic, store
from keras_transformer.artifacts import next_version
from keras_transformer.errors import UserError
from keras_transformer.export.samples import sample_texts
from keras_transformer.progress import say

# The largest mean difference in a piece's log-probability. A misplaced tensor gives more than 1.
TOLERANCES = {"float32": 0.001, "int8": 0.25}

_FORBIDDEN = -1e4
_LONGEST = 24  # pieces of a sample's translation


def export_ctranslate2(bundle: store.Bundle, base_path: Path, precision: str) -> Path:
    if not find_spec("ctranslate2"):
        raise UserError("--format ctranslate2 needs that library: pip install ctranslate2")
    from keras_transformer.export.ctranslate2_spec import describe

    config = bundle.model.config
    # CTranslate2 stores no list of pieces to suppress, so the output layer does it.
    never = bundle.target_tokenizer.never_written(config.output_size)
    never[config.eos_id] = False
    bias = np.where(never, _FORBIDDEN, 0).astype("float32")
    spec = describe(bundle, bias)
    spec.optimize(quantization=None if precision == "float32" else precision)
    version = next_version(base_path, artifacts.Kind.CTRANSLATE2)
    with atomic.writing(version) as scratch:
        scratch.mkdir()
        spec.save(str(scratch))
        (scratch / "source.spm").write_bytes(bundle.tokenizer.sentencepiece_model)
        (scratch / "target.spm").write_bytes(bundle.target_tokenizer.sentencepiece_model)
        (scratch / artifacts.MANIFEST).write_bytes(
            artifacts.to_json(store.export_manifest(bundle, quantization=precision))
        )
        difference = _difference(bundle, scratch, bias)
        found = f"A piece's log-probability differs from the source model's by {difference:.2g} on average"
        if not difference <= TOLERANCES[precision]:
            raise UserError(f"{found}, more than {TOLERANCES[precision]}, so nothing was written.")
    say(f"{found} over sample texts.")
    return version


def _difference(bundle: store.Bundle, folder: Path, bias: np.ndarray) -> float:
    """CTranslate2 translates, and the source model scores what it wrote."""
    import ctranslate2

    from keras_transformer.export.ctranslate2_spec import vocabulary

    config = bundle.model.config
    encoded = bundle.tokenizer.encode([bundle.prefix + text for text in sample_texts(bundle.tokenizer)])
    sources = [ids[: (config.position_limit or 512) - 1] for ids in encoded]
    engine = ctranslate2.Translator(str(folder))
    pieces = [[bundle.tokenizer.piece_names[index] for index in ids] for ids in sources]
    longest = min(_LONGEST, (config.position_limit or _LONGEST) - 1)
    targets = [
        one.hypotheses[0] for one in engine.translate_batch(pieces, beam_size=1, max_decoding_length=longest)
    ]
    theirs = np.concatenate([one.log_probs for one in engine.score_batch(pieces, targets)])

    def padded(rows: list[list[int]]) -> np.ndarray:
        return keras.utils.pad_sequences(rows, padding="post", value=config.pad_id)

    id_of = {
        piece: index for index, piece in enumerate(vocabulary(bundle.target_tokenizer, config.output_size))
    }
    wanted = padded([[*map(id_of.__getitem__, row), config.eos_id] for row in targets])
    shifted = np.pad(wanted[:, :-1], ((0, 0), (1, 0)), constant_values=config.bos_id)
    logits = bundle.model((padded([[*ids, config.eos_id] for ids in sources]), shifted))
    ours = np.take_along_axis(np.asarray(keras.ops.log_softmax(logits + bias)), wanted[..., None], axis=-1)
    return float(np.abs(ours[wanted != config.pad_id, 0] - theirs).mean())
