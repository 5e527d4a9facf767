"""The training benchmark's other peer: the same model in OpenNMT-tf, which training.py starts.

OpenNMT-tf 2.32 needs TensorFlow 2.13, and so an environment of its own, in which this file runs:

    python3.11 -m venv opennmt && opennmt/bin/pip install OpenNMT-tf==2.32.0 tensorflow-cpu==2.13.1

Its argument is a folder with `config.json` and the ids in `source` and `target`. It reads a number of steps
from each line of its input, takes them, and prints the real target tokens that they held.
"""

import json
import sys
from pathlib import Path

import opennmt
import tensorflow as tf


def main(folder: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    # The ids are its words. It adds an unknown word of its own, and ours fill the first four places.
    vocabulary = folder / "vocabulary"
    vocabulary.write_text("\n".join(["<blank>", "<s>", "</s>", *map(str, range(4, config["vocab_size"]))]))
    model = opennmt.models.Transformer(
        num_layers=config["num_layers"],
        num_units=config["d_model"],
        num_heads=config["num_heads"],
        ffn_inner_dim=config["d_ff"],
        dropout=config["dropout"],
        attention_dropout=0.0,  # the paper has neither of these two, and nor have the other contestants
        ffn_dropout=0.0,
        share_embeddings=opennmt.models.EmbeddingsSharingLevel.ALL,
        pre_norm=config["norm"] == "pre",
        output_layer_bias=False,
    )
    data = {"source_vocabulary": str(vocabulary), "target_vocabulary": str(vocabulary)}
    data["source_sequence_controls"] = {"start": False, "end": True}
    model.initialize(data, {"label_smoothing": config["label_smoothing"], "average_loss_in_time": True})
    dataset = model.examples_inputter.make_training_dataset(
        str(folder / "source"),
        str(folder / "target"),
        config["tokens"],
        batch_type="tokens",
        shuffle_buffer_size=-1,
        length_bucket_width=1,
    )
    optimizer = tf.keras.optimizers.legacy.Adam(1e-4, 0.9, 0.98, 1e-9)  # the fused one, as OpenNMT-tf uses

    @tf.function(input_signature=dataset.element_spec)
    def step(source: dict, target: dict) -> tf.Tensor:
        model.train(source, target, optimizer)
        return tf.reduce_sum(target["length"])

    batches = iter(dataset)
    for line in sys.stdin:
        print(sum(int(step(*next(batches))) for _ in range(int(line))), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
