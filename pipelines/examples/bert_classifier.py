"""Fine-tune BERT to classify texts, and export it for serving.

    python pipelines/examples/bert_classifier.py reviews.tsv models/reviews

Each line of the file is a label, a tab and a text. A tenth of the lines is held out.
"""

import argparse
import math
import random
from pathlib import Path

import keras

from keras_transformer import Bert, WarmupSchedule

BATCH_SIZE, MAX_LENGTH = 16, 128

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("examples", type=Path)
parser.add_argument("base_path", type=Path)
parser.add_argument("--model", default="google-bert/bert-base-uncased")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--rate", type=float, default=5e-5)
args = parser.parse_args()

rows = []
for number, line in enumerate(args.examples.read_text("utf-8-sig").split("\n"), 1):
    if "\t" in line:
        rows.append(line.split("\t", 1))
    elif line.strip():
        parser.error(f"{args.examples}, line {number}: expected a label, a tab and a text.")
keras.utils.set_random_seed(0)
random.shuffle(rows)
labels = sorted({label for label, _ in rows})

bert = Bert.from_pretrained(args.model, labels=labels)
steps = args.epochs * math.ceil(len(rows) / BATCH_SIZE)
schedule = WarmupSchedule(bert.config.d_model, steps // 10 + 1, peak_rate=args.rate, total_steps=steps)
bert.compile(keras.optimizers.Adam(schedule, global_clipnorm=1.0))
bert.fit(
    bert.tokenize([text for _, text in rows], max_length=MAX_LENGTH),
    [labels.index(label) for label, _ in rows],
    batch_size=BATCH_SIZE,
    epochs=args.epochs,
    validation_split=0.1,
    verbose=2,
)
print(bert.export(args.base_path, max_length=MAX_LENGTH))
