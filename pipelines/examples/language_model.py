"""A decoder-only language model, which completes a prompt with the key/value cache.

    python pipelines/examples/language_model.py "3 times 7 is"
    python pipelines/examples/language_model.py "A man" --text train.en --steps 2000

Without --text, it learns the multiplication table. Its layers are those of recent language models: rotary
positions, grouped queries, a gated feed-forward network and RMS normalisation before each sub-layer.
"""

import argparse
from pathlib import Path

import keras
import numpy as np

from keras_transformer import SequenceLoss, Tokenizer, WarmupSchedule, beam_search
from keras_transformer.layers import Decoder, TokenEmbedding

D_MODEL, BATCH_SIZE, LONGEST = 64, 32, 40
BOS, EOS = 2, 3  # `Tokenizer` keeps these ids free, and 0 for padding


class LanguageModel(keras.Model):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.embed = TokenEmbedding(vocab_size, D_MODEL)
        recent = {"rotary": True, "num_key_value_heads": 2, "gated": True, "activation": "silu"}
        self.decoder = Decoder(2, d_ff=128, num_heads=4, dropout=0.0, norm="pre", rms_norm=True, **recent)

    def call(self, ids):
        return self.embed(self.decoder(self.embed(ids)), reverse=True)

    def step(self, ids, cache):
        """The next ids `[N, T]` to the logits `[N, V]` of what follows them."""
        y, cache = self.decoder(self.embed(ids), cache=cache)
        return self.embed(y, reverse=True)[:, -1], cache

    def complete(self, prompt: list[int]) -> list[int]:
        ids, cache = np.array([[BOS, *prompt]], "int32"), self.decoder.new_cache(batch_size=1)
        if prompt:
            _, cache = self.step(ids[:, :-1], cache)
        found, _ = beam_search(self.step, cache, ids[:, -1], eos_id=EOS, max_length=LONGEST)
        return prompt + [one for one in found[0, 0].numpy().tolist() if one != EOS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", nargs="+", metavar="PROMPT")
    parser.add_argument("--text", type=Path, help="one sentence a line, in UTF-8")
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args()
    keras.utils.set_random_seed(0)

    table = [f"{a} times {b} is {a * b}." for a in range(10) for b in range(10)]
    texts = args.text.read_text(encoding="utf-8-sig").splitlines() if args.text else table
    tokenizer = Tokenizer.train(texts, vocab_size=2000 if args.text else 280)
    rows = [[BOS, *ids, EOS][:LONGEST] for ids in tokenizer.encode(texts)]
    rows = keras.utils.pad_sequences(rows, padding="post")
    rows = rows[np.random.default_rng(0).integers(len(rows), size=args.steps * BATCH_SIZE)]

    model = LanguageModel(tokenizer.vocab_size)
    schedule = WarmupSchedule(D_MODEL, max(1, args.steps // 10), peak_rate=0.005, total_steps=args.steps)
    model.compile(keras.optimizers.Adam(schedule), SequenceLoss(label_smoothing=0.0))
    model.fit(rows[:, :-1], rows[:, 1:], batch_size=BATCH_SIZE)
    print(*tokenizer.decode([model.complete(ids) for ids in tokenizer.encode(args.prompts)]), sep="\n")


if __name__ == "__main__":
    main()
