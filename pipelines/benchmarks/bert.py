"""Compare a published BERT with transformers on a text file of running prose, and score its heads on it.

python pipelines/benchmarks/bert.py google-bert/bert-base-uncased newstest2014.en
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

from keras_transformer import Bert

name, lines = sys.argv[1], Path(sys.argv[2]).read_text("utf-8").removesuffix("\n").split("\n")
bert, tokenizer = Bert.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)

differing = (bert.tokenize(lines)[0] != tokenizer(lines, padding=True)["input_ids"]).any(axis=1)
print(f"lines with other ids: {differing.sum()} of {len(lines)}")

firsts, seconds = lines[0:32:2], lines[1:32:2]
with torch.no_grad():
    inputs = tokenizer(firsts, seconds, padding=True, return_tensors="pt")
    wanted = transformers.BertForPreTraining.from_pretrained(name)(**inputs)
found = bert(bert.tokenize(firsts, seconds))
for head, logits in zip(("masked_words", "next_sentence"), wanted.to_tuple(), strict=True):
    print(f"largest difference in {head} logits: {np.abs(found[head].numpy() - logits.numpy()).max():.1e}")

documents = [lines[start : start + 10] for start in range(0, len(lines), 10)]
bert.compile(jit_compile=False)
print(bert.evaluate(bert.pretraining_batches(documents, batch_size=16), steps=4, return_dict=True, verbose=0))
