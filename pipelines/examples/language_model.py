"""A language model from text to text: trained on all GPUs, exported, and called over gRPC.

python pipelines/examples/language_model.py models/table "3 times 7 is"
python pipelines/examples/language_model.py models/captions "A man" --text train.en --steps 2000
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import grpc
import keras
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from keras_transformer import SequenceLoss, Tokenizer, WarmupSchedule, sample
from keras_transformer.layers import Decoder, TextTokenizer, TokenEmbedding

BOS, EOS = 2, 3  # `Tokenizer` keeps these ids free, and 0 for padding.
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("base_path", type=Path, help="a new folder")
parser.add_argument("prompts", nargs="+", help="texts to go on from; each is cut after 511 subwords")
parser.add_argument("--text", type=Path, help="one sentence a line; by default, the multiplication table")
parser.add_argument("--steps", type=int, default=600)
args = parser.parse_args()
if args.base_path.exists():
    parser.error(f"{args.base_path} exists already.")
keras.utils.set_random_seed(0)

table = [f"{a} times {b} is {a * b}." for a in range(10) for b in range(10)]
lines = args.text.read_text(encoding="utf-8-sig").split("\n") if args.text else table
texts = [line for line in lines if line.strip()]
if not texts:
    parser.error(f"{args.text} has no text.")
tokenizer = Tokenizer.train(texts, vocab_size=2000 if args.text else 280)
to_rows = TextTokenizer(tokenizer, bos_id=BOS, eos_id=EOS, max_length=64)
to_prompts = TextTokenizer(tokenizer, bos_id=BOS, max_length=512, padding_side="left")
rows = tf.data.Dataset.from_tensor_slices(texts).shuffle(len(texts)).repeat().batch(32).map(to_rows)

with tf.distribute.MirroredStrategy().scope():
    embed, inputs = TokenEmbedding(tokenizer.vocab_size, 64), keras.Input([None], dtype="int32")
    decoder = Decoder(2, d_ff=128, num_heads=4, dropout=0.0, norm="pre", rotary=True, gated=True)
    model = keras.Model(inputs, embed(decoder(embed(inputs)), reverse=True))
    schedule = WarmupSchedule(64, max(1, args.steps // 10), peak_rate=0.005, total_steps=args.steps)
    model.compile(keras.optimizers.Adam(schedule), SequenceLoss(label_smoothing=0.0))
model.fit(rows.map(lambda ids: (ids[:, :-1], ids[:, 1:])), steps_per_epoch=args.steps, shuffle=False)


def step(ids, cache):  # The next ids [N, T] give the logits [N, V] of what follows them.
    y, cache = decoder(embed(ids), cache=cache)
    return embed(y[:, -1:], reverse=True)[:, 0], cache


def complete(text):
    text = tf.strings.regex_replace(text, " +$", "")  # A space belongs to the subword that follows it.
    ids = tf.pad(to_prompts(text), [[0, 0], [1, 0]])  # A step needs a position, even before an empty prompt.
    _, cache = step(ids[:, :-1], decoder.new_cache(tf.shape(ids)[0]))
    drawn = sample(step, cache, ids[:, -1], EOS, max_length=64, top_p=0.7)
    return {"text": to_prompts(tf.concat([ids, drawn], axis=1), reverse=True)}


archive = keras.export.ExportArchive()
archive.track(to_prompts)
archive.add_endpoint("serving_default", complete, [tf.TensorSpec([None], tf.string, name="text")])
archive.write_out(str(args.base_path / "1"), verbose=False)

request = predict_pb2.PredictRequest(model_spec={"name": "default"})
request.inputs["text"].CopyFrom(tf.make_tensor_proto(args.prompts))
serve = sys.executable, "-m", "keras_transformer", "serve", f"--model_base_path={args.base_path}", "--port=0"
with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
    try:
        announced = (re.search(r"over gRPC at ([\d.]+:\d+)", line) for line in server.stderr)
        with grpc.insecure_channel(next(filter(None, announced))[1]) as channel:
            response = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, timeout=60)
    finally:
        server.terminate()
print(*(text.decode() for text in response.outputs["text"].string_val), sep="\n")
