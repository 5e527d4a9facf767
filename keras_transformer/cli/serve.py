"""The `serve` command."""

import gc
import logging
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keras_transformer.cli.serve_flags import boolean, channel_arguments
from keras_transformer.cli.startup import import_frameworks
from keras_transformer.errors import UserError
from keras_transformer.progress import say
from keras_transformer.server.limits import Limits

if TYPE_CHECKING:
    from keras_transformer.server.settings import Batching


def _flag(name: str, metavar: str, meaning: str) -> Any:
    """With underscores, as TF Serving spells it."""
    return typer.Option(f"--{name}", metavar=metavar, help=meaning)


def serve(
    base_path: Annotated[str, _flag("model_base_path", "PATH", "Where `export` wrote to.")] = "",
    name: Annotated[str, _flag("model_name", "NAME", "The name that clients ask for.")] = "default",
    config_file: Annotated[
        str, _flag("model_config_file", "FILE", "Several models, version policies and labels.")
    ] = "",
    config_poll: Annotated[
        int, _flag("model_config_file_poll_wait_seconds", "N", "0 reads that file once.")
    ] = 0,
    early_labels: Annotated[
        str, _flag("allow_version_labels_for_unavailable_models", "BOOL", "For labels at start-up.")
    ] = "false",
    poll: Annotated[int, _flag("file_system_poll_wait_seconds", "N", "0 looks for versions once.")] = 1,
    warm_up: Annotated[
        str, _flag("enable_model_warmup", "BOOL", "Run a version's warm-up requests first.")
    ] = "true",
    host: Annotated[str, _flag("host", "HOST", "0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, _flag("port", "N", "The gRPC port; 0 picks a free one.")] = 8500,
    rest_port: Annotated[
        int, _flag("rest_api_port", "N", "The port of REST and the playground; 0 is off.")
    ] = 0,
    rest_timeout: Annotated[
        int, _flag("rest_api_timeout_in_ms", "N", "The deadline of a REST request; 0 is none.")
    ] = 30000,
    monitoring_file: Annotated[
        str, _flag("monitoring_config_file", "FILE", "Turns on Prometheus metrics.")
    ] = "",
    ssl_file: Annotated[str, _flag("ssl_config_file", "FILE", "Turns on TLS for gRPC.")] = "",
    grpc_arguments: Annotated[
        str, _flag("grpc_channel_arguments", "A=1,B=2", "Settings of the gRPC library.")
    ] = "",
    batch: Annotated[str, _flag("enable_batching", "BOOL", "Batch across clients.")] = "true",
    batching_file: Annotated[
        str, _flag("batching_parameters_file", "FILE", "The sizes of batches and of the queue.")
    ] = "",
    intra_op: Annotated[
        int, _flag("tensorflow_intra_op_parallelism", "N", "Threads for one op; 0 is all cores.")
    ] = 0,
    inter_op: Annotated[
        int, _flag("tensorflow_inter_op_parallelism", "N", "Ops at a time; 0 is one a core.")
    ] = 0,
    both_ops: Annotated[int, _flag("tensorflow_session_parallelism", "N", "Sets those two.")] = 0,
) -> None:
    """Serve exported models over TF Serving's gRPC and REST protocols, with its flags."""
    from keras_transformer.server import model_config, ports, settings

    # All this is checked before TensorFlow's slow import.
    _check_counts(
        file_system_poll_wait_seconds=poll,
        model_config_file_poll_wait_seconds=config_poll,
        rest_api_timeout_in_ms=rest_timeout,
        tensorflow_intra_op_parallelism=intra_op,
        tensorflow_inter_op_parallelism=inter_op,
        tensorflow_session_parallelism=both_ops,
    )
    batching = _batching(boolean("--enable_batching", batch), batching_file)
    options: dict[str, Any] = {
        "config_file": config_file,
        "config_poll_seconds": config_poll,
        "allow_early_labels": boolean("--allow_version_labels_for_unavailable_models", early_labels),
        "poll_seconds": poll,
        "warm_up": boolean("--enable_model_warmup", warm_up),
        "batching": batching,
        "limits": Limits(rows=max(Limits.rows, batching.request_rows or 0)),
        "credentials": settings.read_credentials(ssl_file) if ssl_file else None,
        "channel_arguments": channel_arguments(grpc_arguments),
        "rest_port": rest_port or None,
        "rest_timeout_seconds": rest_timeout / 1000,
        "metrics_path": settings.read_metrics_path(monitoring_file) if monitoring_file else None,
    }
    if options["metrics_path"] and not rest_port:
        say("Metrics are served on the REST port, which is off. Turn it on with --rest_api_port=8501.")
    if config_file and base_path:
        say("--model_config_file takes the place of --model_base_path and --model_name.")
    model_config.check_start(
        model_config.configured(name, base_path, config_file), options["allow_early_labels"]
    )
    ports.check_ports(host, port, rest_port or None)

    _start_tensorflow(intra_op or both_ops, inter_op or both_ops)
    from keras_transformer.server.app import Server

    gc.freeze()  # a collection holds up every request, and need not go through all that was imported
    _log_to_stderr()
    Server(name, base_path, host=host, port=port, **options).run_until_signalled()


def _check_counts(**counts: int) -> None:
    for name, value in counts.items():
        if not 0 <= value < 2**31:
            raise UserError(f"--{name} is {value}. Give 0 or more, up to {2**31 - 1}.")


def _batching(enabled: bool, path: str) -> "Batching":
    from keras_transformer.server.settings import Batching, read_batching

    if path and not enabled:
        raise UserError("--batching_parameters_file contradicts --enable_batching=false. Leave one out.")
    return read_batching(path) if path else Batching(enabled)


def _start_tensorflow(intra_op: int, inter_op: int) -> None:
    import_frameworks()
    import tensorflow as tf

    # The process has one pool of each kind, which its first op sizes.
    if intra_op:
        tf.config.threading.set_intra_op_parallelism_threads(intra_op)
    if inter_op:
        tf.config.threading.set_inter_op_parallelism_threads(inter_op)


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("keras_transformer.server")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
