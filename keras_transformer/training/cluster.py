"""The devices and workers that a run uses, and what they need to tell each other."""

import functools
import json
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import keras
import numpy as np
import safetensors.numpy
from tensorboard import compat  # its `tf` has TensorFlow's error classes even where that is not installed

from keras_transformer import runtime
from keras_transformer.artifacts import Arrays
from keras_transformer.errors import Adapted, UserError
from keras_transformer.optimization.keras_compat import cpu_multiplies_bfloat16
from keras_transformer.optimization.trainer import training_backend
from keras_transformer.training.recipe import Recipe, Settings

Value = TypeVar("Value")

_NCCL = "KERAS_TRANSFORMER_NCCL"  # at 0, GPUs sum their gradients without that library
_MESSAGE_BYTES = 1 << 24  # the most bytes in one all-reduce; float32 holds every integer up to this


@functools.cache
def _mirrored_strategy(devices: tuple, nccl: bool = True) -> Any:
    """One strategy for the whole process, which numbers its all-reduces apart from a user's own strategy.

    Each new strategy numbers them from the same start, and TensorFlow aborts if a number recurs with another
    shape.
    """
    import tensorflow as tf

    class MirroredStrategy(tf.distribute.MirroredStrategy):
        _collective_key_base = 1000

    return MirroredStrategy(list(devices), None if nccl else tf.distribute.ReductionToOneDevice())


class Cluster:
    """Every GPU of this machine, or of all the workers in TF_CONFIG; without any, the CPU."""

    def __init__(self) -> None:
        self.workers, self.is_chief = _workers(), True
        self._strategy: Any = None
        if training_backend() == "tensorflow":
            self._find_tensorflow_devices()
        else:
            self._find_jax_devices()
        if warning := runtime.too_new_gpu_warning() if self.has_gpu else runtime.unseen_gpu_warning():
            warnings.warn(warning, Adapted, stacklevel=2)

    def best_precision(self, settings: Settings) -> str:
        """bfloat16 if the devices multiply it in hardware, and otherwise float32."""
        if self.has_gpu:
            has_bfloat16 = min(self._capabilities) >= 8
        else:  # the kernels that make it safe on a CPU need XLA
            has_bfloat16 = settings.get("xla", Recipe.xla) and cpu_multiplies_bfloat16()
        return "bfloat16" if has_bfloat16 else "float32"

    def _find_tensorflow_devices(self) -> None:
        import tensorflow as tf

        found = tf.config.get_visible_devices("GPU")
        nccl = os.environ.get(_NCCL) != "0"
        if self.workers > 1:
            # Left to choose, TensorFlow all-reduces between GPUs over gRPC.
            kinds = tf.distribute.experimental.CommunicationImplementation
            on_gpus = kinds.NCCL if nccl else kinds.RING
            kind = on_gpus if found else kinds.AUTO
            options = tf.distribute.experimental.CommunicationOptions(implementation=kind)
            self._strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
            self.is_chief = self._strategy.extended.should_checkpoint
        local = tf.config.list_logical_devices("GPU" if found else "CPU")
        if self._strategy is None and len(local) > 1:
            self._strategy = _mirrored_strategy(tuple(local), nccl)
        self.devices = 1 if self._strategy is None else self._strategy.num_replicas_in_sync
        self.has_gpu = bool(found)
        details = [tf.config.experimental.get_device_details(gpu) for gpu in found]
        self._gpu_names = [detail.get("device_name", "unknown") for detail in details]
        self._capabilities = [detail.get("compute_capability", (0,))[0] for detail in details]

    def _find_jax_devices(self) -> None:
        if self.workers > 1:
            raise UserError("TF_CONFIG names several workers, which needs KERAS_BACKEND=tensorflow.")
        import jax

        devices = jax.devices()
        self.devices, self.has_gpu = len(devices), devices[0].platform != "cpu"
        self._capabilities = [float(getattr(device, "compute_capability", 8)) for device in devices]
        self._gpu_names = [device.device_kind for device in devices if self.has_gpu]
        if self.devices > 1:
            keras.distribution.set_distribution(keras.distribution.DataParallel())

    def __str__(self) -> str:
        kind = "GPU" if self.has_gpu else "CPU"
        devices = f"{self.devices} {kind}s" if self.devices > 1 else f"1 {kind}"
        if self.workers > 1:
            devices += f" of {self.workers} workers"
        if not self.has_gpu:
            return devices
        counts = Counter(self._gpu_names).items()
        names = ", ".join(f"{count} x {name}" if count > 1 else name for name, count in counts)
        return f"{devices} (here {names})" if self.workers > 1 else f"{devices} ({names})"

    def scope(self) -> AbstractContextManager:
        return nullcontext() if self._strategy is None else self._strategy.scope()

    def total(self, numbers: Any) -> np.ndarray:
        """The float32 sum of `numbers` over the workers, all of which must call this."""
        values = np.asarray(numbers, "float32")
        if self.workers == 1:
            return values
        import tensorflow as tf

        local = self.devices // self.workers
        # The sum is over replicas, so only each worker's first one contributes the numbers.
        once = self._strategy.experimental_distribute_values_from_function(
            lambda replica: tf.constant(values * (replica.replica_id_in_sync_group % local == 0))
        )
        return self._strategy.reduce("SUM", once, axis=None).numpy()

    def from_chief(self, action: Callable[[], Value]) -> Value:
        """Run `action` on the chief alone. Every worker gets its result, as JSON, or its UserError."""
        if self.workers == 1:
            return action()
        outcome: dict[str, Any] = {}
        if self.is_chief:
            try:
                outcome["result"] = action()
            except UserError as error:
                outcome["error"] = str(error)
        outcome = json.loads(self._broadcast(json.dumps(outcome).encode() if self.is_chief else b""))
        if "error" in outcome:
            raise UserError(outcome["error"])
        return outcome["result"]

    def arrays_from_chief(self, arrays: Arrays) -> Arrays:
        """The chief's `arrays`, on every worker. What the other workers pass is ignored."""
        received = self._broadcast(safetensors.numpy.save(arrays) if self.is_chief else b"")
        return arrays if self.is_chief else safetensors.numpy.load(received)

    def _broadcast(self, message: bytes) -> bytes:
        """Send the chief's `message` to all workers, as a sum to which the others add zeros.

        Every kind of collective can sum. A byte is exact in float32, and so is each half of the length.
        """
        whole, rest = self.total(divmod(len(message), _MESSAGE_BYTES)).astype(int)
        received = bytearray()
        for size in [_MESSAGE_BYTES] * whole + ([rest] if rest else []):
            part = np.frombuffer(message, "uint8", size, len(received)) if self.is_chief else np.zeros(size)
            received += self.total(part).astype("uint8").tobytes()
        return bytes(received)

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        """Turn TensorFlow's errors for a lost worker and for a full device into messages."""
        try:
            yield
        except compat.tf.errors.ResourceExhaustedError as error:
            raise UserError("A batch does not fit the device's memory. Raise `accumulate`.") from error
        except compat.tf.errors.OpError as error:
            if "nccl" in error.message.lower():
                raise UserError(
                    f"NCCL failed. If no worker has died, set {_NCCL}=0 to train without it. "
                    f"({error.message.strip().splitlines()[-1][:200]})"
                ) from error
            if self.workers == 1:
                raise
            raise UserError(
                "The workers lost touch. Start them all again, and the run resumes from its last checkpoint. "
                f"({type(error).__name__}: {error.message.strip().splitlines()[-1][:200]})"
            ) from error


def _workers() -> int:
    """How many workers TF_CONFIG names, the chief included."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        jobs = config.get("cluster", {})
        count = len(jobs.get("chief", ())) + len(jobs.get("worker", ()))
        if count > 1:
            jobs[config["task"]["type"]][int(config["task"]["index"])]  # this task must be one of them
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"TF_CONFIG is malformed ({type(error).__name__}: {error}). It should look like "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from None
    return max(count, 1)
