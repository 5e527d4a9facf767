"""Floats in and tokens out, as in speech recognition: trained on all GPUs, exported, and called over gRPC.

    python pipelines/examples/frames_to_tokens.py models/frames

The recordings are made up. Each of ten digits has its own sound, and lasts for two or three noisy frames.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import grpc
import keras
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from keras_transformer import SequenceLoss, WarmupSchedule, beam_search
from keras_transformer.layers import Decoder, Encoder, PositionalEncoding, TokenEmbedding

D_MODEL, FEATURES, MOST_DIGITS, BATCH_SIZE = 32, 8, 4, 64
PAD, BOS, EOS, FIRST_DIGIT = range(4)
SOUNDS = np.random.default_rng(0).normal(size=(10, FEATURES))


def recordings(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Frames `[B, S, FEATURES]`, padded with zeros, and their tokens `[B, T]` from BOS to EOS."""
    rng, frames, tokens = np.random.default_rng(seed), [], []
    for length in rng.integers(1, MOST_DIGITS + 1, count):
        digits = rng.permutation(10)[:length]
        sounds = SOUNDS[digits].repeat(rng.integers(2, 4, length), axis=0)
        frames.append(rng.normal(sounds, 0.2))
        tokens.append([BOS, *digits + FIRST_DIGIT, EOS])
    pad = keras.utils.pad_sequences
    return pad(frames, dtype="float32", padding="post"), pad(tokens, padding="post", value=PAD)


class Recognizer(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.mask, self.project = keras.layers.Masking(), keras.layers.Dense(D_MODEL)
        self.embed, self.positions = TokenEmbedding(FIRST_DIGIT + 10, D_MODEL), PositionalEncoding()
        sizes = {"d_ff": 64, "num_heads": 4, "dropout": 0.0, "norm": "pre"}
        self.encoder, self.decoder = Encoder(1, **sizes), Decoder(1, **sizes)

    def encode(self, frames):
        return self.encoder(self.positions(self.project(self.mask(frames))))

    def call(self, inputs):
        frames, ids = inputs
        return self.embed(self.decoder(self.positions(self.embed(ids)), self.encode(frames)), reverse=True)

    def step(self, ids, cache):
        y, cache = self.decoder(self.positions(self.embed(ids), start=cache.length), cache=cache)
        return self.embed(y, reverse=True)[:, -1], cache

    def search(self, frames):
        batch = tf.shape(frames)[0]
        cache = self.decoder.new_cache(batch, self.encode(frames))
        ids, scores = beam_search(self.step, cache, tf.fill([batch], BOS), EOS, max_length=MOST_DIGITS)
        return {"tokens": ids[:, 0], "score": scores[:, 0]}


def train(steps: int) -> Recognizer:
    frames, tokens = recordings(steps * BATCH_SIZE, seed=1)
    with tf.distribute.MirroredStrategy().scope():
        model = Recognizer()
        model((frames[:1], tokens[:1]))
        schedule = WarmupSchedule(D_MODEL, max(1, steps // 10), peak_rate=0.01, total_steps=steps)
        model.compile(keras.optimizers.Adam(schedule), SequenceLoss(label_smoothing=0.0))
    model.fit((frames, tokens[:, :-1]), tokens[:, 1:], batch_size=BATCH_SIZE)
    return model


def export(model: Recognizer, version: Path) -> None:
    # Save the bare variables. TF Serving cannot restore those that are reached through a Keras model.
    root = tf.Module()
    root.weights = [weight.value for weight in model.weights]
    search = tf.function(model.search, input_signature=[tf.TensorSpec([None, None, FEATURES], name="frames")])
    tf.saved_model.save(root, str(version), {"beam_search": search})


def recognize(address: str, frames: np.ndarray) -> np.ndarray:
    request = PredictRequest(model_spec={"name": "frames", "signature_name": "beam_search"})
    request.inputs["frames"].CopyFrom(tf.make_tensor_proto(frames))
    with grpc.insecure_channel(address) as channel:
        return tf.make_ndarray(PredictionServiceStub(channel).Predict(request, timeout=60).outputs["tokens"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("base_path", type=Path, help="a new folder")
    parser.add_argument("--steps", type=int, default=800)
    args = parser.parse_args()
    if args.base_path.exists():
        parser.error(f"{args.base_path} exists already.")
    keras.utils.set_random_seed(0)
    export(train(args.steps), args.base_path / "1")

    frames, tokens = recordings(200, seed=2)
    flags = "--model_name=frames", f"--model_base_path={args.base_path}", "--port=0"
    serve = sys.executable, "-m", "keras_transformer", "serve", *flags
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            announced = (re.search(r"over gRPC at ([\d.]+:\d+)", line) for line in server.stderr)
            found = recognize(next(filter(None, announced))[1], frames)
        finally:
            server.terminate()
    wanted = np.where(tokens == PAD, EOS, tokens)[:, 1:-1]
    print(f"Unseen recordings that the server got wholly right: {(found == wanted).all(axis=1).mean():.1%}")


if __name__ == "__main__":
    main()
