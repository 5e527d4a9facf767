"""Runs an export as TF Serving does, with nothing of this package, so that another TensorFlow can do it.

    python -P tests/server/session.py VERSION REQUESTS ANSWERS

REQUESTS is a pickled list of (signature, inputs), and ANSWERS becomes one of their outputs.
"""

import pickle
import sys
from pathlib import Path

import tensorflow as tf
import tensorflow_text

if __name__ == "__main__":
    version, requests, answers = map(Path, sys.argv[1:])
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        signatures = tf.compat.v1.saved_model.load(session, ["serve"], str(version)).signature_def
        outputs = [
            session.run(
                {key: info.name for key, info in signatures[name].outputs.items()},
                {info.name: inputs[key] for key, info in signatures[name].inputs.items()},
            )
            for name, inputs in pickle.loads(requests.read_bytes())
        ]
    answers.write_bytes(pickle.dumps(outputs))
    print(tf.__version__, tensorflow_text.__version__)
