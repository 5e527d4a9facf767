"""Checks that TensorFlow finds the GPUs, that they compute the CPU's update, and how the speed scales.

    make gpu-test
    python pipelines/gpu_test.py --logical-cpus 2 --preset tiny --tokens 512    # the same without a GPU

It trains with `model.fit` under `MirroredStrategy` on 1, 2, 4, ... and all devices, on generated sentences.
The status is 1 if no GPU is found, an update differs from the CPU's, or training gives no finite loss.
"""

import argparse
import math
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from keras_transformer import ParallelCorpus, Tokenizer
from keras_transformer.data.generated import generated_pairs
from keras_transformer.runtime import unseen_gpu_warning

TOLERANCE = 1e-4  # of the largest change in a weight; devices add floats in different orders
UPDATES = 3

Weights = list[np.ndarray]


class Setup(NamedTuple):
    """The settings and data that each measuring process is given."""

    args: argparse.Namespace
    pairs: list[tuple[str, str]]
    tokenizer: Tokenizer
    precision: str  # of the timed training; updates are compared in float32


def find_devices(logical_cpus: int | None) -> tuple[int, str]:
    """How many devices there are, and the precision that `train` would pick for them."""
    import tensorflow as tf

    if logical_cpus:
        print(f"{logical_cpus} logical CPUs stand in for GPUs. They share the cores, so expect no speed-up.")
        return logical_cpus, "float32"
    gpus = tf.config.list_physical_devices("GPU")
    if not gpus:
        no_driver = (
            "TensorFlow sees no GPU. Check that nvidia-smi lists one, that CUDA_VISIBLE_DEVICES does not "
            'hide it, and that you have run: pip install "tensorflow[and-cuda]==2.21.*".'
        )
        sys.exit(f"FAILED: {unseen_gpu_warning() or no_driver}")
    details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
    for index, detail in enumerate(details):
        print(f"GPU {index}: {detail.get('device_name', 'unnamed')}")
    has_bfloat16 = all(detail.get("compute_capability", (0, 0)) >= (8, 0) for detail in details)
    return len(gpus), "mixed_bfloat16" if has_bfloat16 else "float32"


def train_briefly(setup: Setup, strategy: Any, start: Weights | None = None) -> tuple[Weights, Weights]:
    """A small model's weights before and after a few updates."""
    import keras

    from keras_transformer import Transformer, TransformerConfig

    # Dropout differs between replicas, and at ReLU's kink a rounding error can switch a gradient on or off.
    config = TransformerConfig.preset(
        "tiny", vocab_size=setup.tokenizer.vocab_size, num_layers=1, dropout=0.0, activation="gelu"
    )
    with strategy.scope():
        model = Transformer(config)
        # With the usual epsilon, Adam would hide a wrongly scaled gradient and magnify rounding errors.
        model.compile(keras.optimizers.Adam(0.5, epsilon=1.0))
    if start:
        model.set_weights(start)
    before = model.get_weights()
    batches = ParallelCorpus.from_pairs(setup.pairs[:1000]).batches(setup.tokenizer, 1024)
    model.fit(batches, steps_per_epoch=UPDATES, verbose=0)
    return before, model.get_weights()


def tokens_a_second(setup: Setup, strategy: Any) -> float:
    """Target tokens a second, with a batch that grows with the devices. NaN if training diverged."""
    import keras

    from keras_transformer import Transformer, TransformerConfig

    args = setup.args
    tokens = args.tokens * strategy.num_replicas_in_sync
    batches = ParallelCorpus.from_pairs(setup.pairs).batches(setup.tokenizer, tokens)
    with strategy.scope():
        model = Transformer(TransformerConfig.preset(args.preset), dtype=setup.precision)
        model.compile()
    ends: list[float] = []  # of two epochs: the first compiles, and the second is timed
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    history = model.fit(batches, epochs=2, steps_per_epoch=args.steps, callbacks=[clock], verbose=0).history
    if model.skipped_updates or not all(map(math.isfinite, history["loss"])):
        return math.nan
    targets = (batches.batch(args.steps + number)[1] for number in range(args.steps))
    return sum(int((ids != model.config.pad_id).sum()) for ids in targets) / (ends[1] - ends[0])


def on_devices(setup: Setup, count: int, start: Weights) -> tuple[Weights, float | None]:
    """The weights after the updates from `start`, and the speed, on the first `count` devices."""
    import tensorflow as tf

    tf.get_logger().setLevel("ERROR")
    kind = "CPU" if setup.args.logical_cpus else "GPU"
    if kind == "CPU":
        tf.config.set_visible_devices([], "GPU")
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)
    strategy = tf.distribute.MirroredStrategy([f"{kind}:{index}" for index in range(count)])
    tf.config.experimental.enable_tensor_float_32_execution(False)  # it keeps only 10 bits of a factor
    _, after = train_briefly(setup, strategy, start)
    tf.config.experimental.enable_tensor_float_32_execution(True)
    return after, tokens_a_second(setup, strategy) if setup.args.steps else None


def largest_difference(one: Weights, other: Weights) -> float:
    return float(np.max([np.abs(a - b).max() for a, b in zip(one, other, strict=True)]))


def check(setup: Setup, counts: list[int]) -> list[str]:
    """Prints a row for each number of devices, and returns what is wrong."""
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")  # this process is the reference
    start, wanted = train_briefly(setup, tf.distribute.get_strategy())
    print("\n| Devices | Difference from the CPU's update | Target tokens a second | Speed-up |")
    print("|---|---|---|---|", flush=True)
    faults, speeds = [], []
    for count in counts:
        # A new process, because TensorFlow can abort when two strategies all-reduce in one.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found, speed = process.submit(on_devices, setup, count, start).result()
        difference = largest_difference(found, wanted) / largest_difference(start, wanted)
        where = "On 1 device" if count == 1 else f"On {count} devices"
        if not difference <= TOLERANCE:
            faults.append(f"{where}, the update differs from the CPU's by more than {TOLERANCE}.")
        if speed is not None and math.isnan(speed):
            faults.append(f"{where}, {setup.args.preset} gave a loss or a gradient that is not finite.")
        speeds.append(speed)
        timing = "- | -" if speed is None else f"{speed:,.0f} | {speed / speeds[0]:.2f}"
        print(f"| {count} | {difference:.1e} | {timing} |", flush=True)
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--preset", default="base", choices=["tiny", "small", "base", "big"])
    parser.add_argument("--tokens", type=int, default=8192, help="in each device's share of a batch")
    parser.add_argument("--steps", type=int, default=50, help="timed steps; 0 checks only the update")
    parser.add_argument("--logical-cpus", type=int, metavar="N", help="run on these in place of GPUs")
    args = parser.parse_args()
    if args.steps < 0 or args.tokens < 64 or (args.logical_cpus is not None and args.logical_cpus < 1):
        parser.error("--steps is at least 0, --tokens at least 64, and --logical-cpus at least 1")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

    devices, precision = find_devices(args.logical_cpus)
    pairs = generated_pairs(max(1000, devices * args.tokens))  # enough for several whole batches
    setup = Setup(args, pairs, Tokenizer.train(ParallelCorpus.from_pairs(pairs[:1000]), 400), precision)
    if args.steps:
        print(f"The speed is that of {args.preset} in {precision}, with {args.tokens:,} tokens a device.")
    faults = check(setup, [*(2**power for power in range((devices - 1).bit_length())), devices])
    if faults:
        sys.exit("\n".join(f"FAILED: {fault}" for fault in faults))
    print("\nPassed.")


if __name__ == "__main__":
    main()
