"""The `serve` command, which takes TF Serving's flags as TF Serving reads them."""

import gc
import ipaddress
import logging
import os
from functools import cache, partial
from typing import Any

from typer.core import TyperCommand

from keras_transformer.checks import as_path
from keras_transformer.cli.options import flag
from keras_transformer.cli.startup import import_frameworks, warn_of_too_new_gpu
from keras_transformer.errors import UserError
from keras_transformer.progress import logger
from keras_transformer.runtime import return_tensor_memory

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}

# TF Serving's flags that tune parts which this server lacks, or turn on what is always on here.
_IGNORED = (
    *("rest_api_num_threads", "grpc_max_threads", "num_load_threads", "num_unload_threads"),
    *("max_num_load_retries", "load_retry_interval_micros", "flush_filesystem_caches"),
    *("num_request_iterations_for_warmup", "remove_unused_fields_from_bundle_metagraph"),
    *("enable_grpc_healthcheck_service", "enable_profiler", "skip_initialize_tpu"),
    *("num_tflite_pools", "num_tflite_interpreters_per_pool"),
    *("xla_cpu_compilation_enabled", "xla_gpu_compilation_enabled", "enable_signature_method_name_check"),
)
# TF Serving's flags that ask for a feature which this server lacks. Each is accepted only with the values
# that leave the feature off.
_REFUSED = {
    **dict.fromkeys(("grpc_socket_path", "platform_config_file", "mixed_precision"), ("",)),
    **dict.fromkeys(("tensorflow_session_config_file", "thread_pool_factory_config_file"), ("",)),
    **dict.fromkeys(("prefer_tflite_model", "enable_per_model_batching_parameters"), ("false", "0")),
    **dict.fromkeys(("use_alts_credentials", "enable_serialization_as_tensor_content"), ("false", "0")),
    "per_process_gpu_memory_fraction": ("0", "0.0"),
    "saved_model_tags": ("serve",),
}


class ServeCommand(TyperCommand):
    """Lets a boolean flag stand alone, and ignores or refuses the flags of TF Serving that `serve` lacks."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.rich_markup_mode = None  # rich's tables would cut TF Serving's long flag names short
        super().format_help(ctx, formatter)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        switches = {param.opts[0] for param in self.params if param.metavar == "BOOL"}
        kept = []
        for word, following in zip(args, [*args[1:], ""], strict=False):
            option, equals, value = word.partition("=")
            name = option[2:] if option.startswith("--") else ""
            if name in _IGNORED:
                logger.info(f"{option} has no effect on this server.")
            elif name in _REFUSED:
                if not equals or value.lower() not in _REFUSED[name]:
                    raise UserError(f"{option} is not supported. Leave it out, or use the TF Serving image.")
            else:
                alone = word in switches and following.lower() not in _BOOLEANS
                kept.append(f"{word}=true" if alone else word)
        return super().parse_args(ctx, kept)


def _count(name: str, meaning: str, default: int = 0) -> Any:
    def check(value: int) -> int:
        if not 0 <= value < 2**31:
            raise UserError(f"{name} is {value}. Give 0 or more, up to {2**31 - 1}.")
        return value

    return flag(f"{name} N", meaning, default, callback=check)


def _switch(name: str, meaning: str, default: str = "false") -> Any:
    def parse(value: str) -> bool:
        if value.lower() not in _BOOLEANS:
            raise UserError(f"{name} takes =true or =false, not '{value}'.")
        return _BOOLEANS[value.lower()]

    return flag(f"{name} BOOL", meaning, default, callback=parse)


def serve(
    base_path: str = flag("--model_base_path PATH", "Where `export` wrote to.", ""),
    name: str = flag("--model_name NAME", "The name that clients ask for.", "default"),
    config_file: str = flag("--model_config_file FILE", "Models, version policies, labels.", ""),
    config_poll: int = _count("--model_config_file_poll_wait_seconds", "0 reads that file once."),
    early_labels: Any = _switch("--allow_version_labels_for_unavailable_models", "For labels at start-up."),
    poll: int = _count("--file_system_poll_wait_seconds", "0 looks for versions once.", 1),
    warm_up: Any = _switch("--enable_model_warmup", "Run the warm-up requests first.", "true"),
    memory_files: list[str] | None = flag("--memory_file PATH", "Approved translations. Repeatable."),
    glossary_files: list[str] | None = flag("--glossary_file FILE", "Terms to use. Repeatable."),
    host: str = flag("--host HOST", "0.0.0.0 lets other machines in, with keys.", "127.0.0.1"),
    port: int = flag("--port N", "The gRPC port; 0 picks a free one.", 8500),
    rest_port: int = flag("--rest_api_port N", "For REST and the playground; 0 is off.", 0),
    rest_timeout: int = _count("--rest_api_timeout_in_ms", "REST's deadline; 0 is the next one.", 30000),
    max_seconds: float | None = flag(
        "--max_request_seconds S", "The deadline of a request without one (600)."
    ),
    cors: Any = _switch("--rest_api_enable_cors_support", "Let other sites' pages call."),
    keys_file: str | None = flag("--api_keys_file FILE", "Clients need one of its keys."),
    allow_anyone: Any = _switch("--allow_unauthenticated", "Anyone who can reach --host may call."),
    monitoring_file: str = flag("--monitoring_config_file FILE", "Turns on metrics.", ""),
    ssl_file: str = flag("--ssl_config_file FILE", "Turns on TLS for gRPC.", ""),
    grpc_arguments: str = flag("--grpc_channel_arguments A=1,B=2", "Settings of gRPC.", ""),
    batching_enabled: Any = _switch("--enable_batching", "Batch across clients.", "true"),
    batching_file: str = flag("--batching_parameters_file FILE", "Batch and queue sizes.", ""),
    intra_op: int = _count("--tensorflow_intra_op_parallelism", "Threads an op; 0 is all cores."),
    inter_op: int = _count("--tensorflow_inter_op_parallelism", "Ops at once; 0 is one a core."),
    both_ops: int = _count("--tensorflow_session_parallelism", "Sets those two."),
) -> None:
    """Serve exported models over TF Serving's gRPC and REST protocols, with its flags."""
    from keras_transformer.server.core import config
    from keras_transformer.server.core.keys import Keys

    if batching_file and not batching_enabled:
        raise UserError("--batching_parameters_file contradicts --enable_batching=false. Leave one out.")
    batching = config.read_batching(batching_file) if batching_file else config.Batching(batching_enabled)
    if max_seconds is not None and not 0 < max_seconds < 2**31:
        raise UserError(f"--max_request_seconds is {max_seconds:g}. Give a positive number of seconds.")
    if keys_file == "":  # an unset shell variable must not open the server to everyone
        raise UserError("--api_keys_file is empty. Give the path of a file with one key on each line.")
    if keys_file and allow_anyone:
        raise UserError("--allow_unauthenticated contradicts --api_keys_file. Leave one out.")
    for option, paths in ("--memory_file", memory_files), ("--glossary_file", glossary_files):
        if missing := [path for path in paths or () if not (path and as_path(path).exists())]:
            raise UserError(f"{option} names '{missing[0]}', which does not exist.")
    limits = config.Limits(
        rows=max(config.Limits.rows, batching.request_rows or 0),
        request_seconds=max_seconds or max(config.Limits.request_seconds, rest_timeout / 1000),
    )
    credentials, verifies_clients = config.read_credentials(ssl_file) if ssl_file else (None, False)
    options: dict[str, Any] = {
        "config_file": config_file,
        "config_poll_seconds": config_poll,
        "allow_early_labels": early_labels,
        "poll_seconds": poll,
        "warm_up": warm_up,
        "onnx_threads": intra_op or both_ops or None,
        "start_tensorflow": partial(_start_tensorflow, intra_op or both_ops, inter_op or both_ops),
        "batching": batching,
        "limits": limits,
        "credentials": credentials,
        "api_keys": Keys.read(keys_file) if keys_file else None,
        "cors": cors,
        "memory_files": list(map(as_path, memory_files or ())),
        "glossary_files": list(map(as_path, glossary_files or ())),
        "channel_arguments": _channel_arguments(grpc_arguments),
        "rest_port": rest_port or None,
        "rest_timeout_seconds": rest_timeout / 1000,
        "metrics_path": config.read_metrics_path(monitoring_file) if monitoring_file else None,
    }
    if options["metrics_path"] and not rest_port:
        logger.info(
            "Metrics are served on the REST port, which is off. Turn it on with --rest_api_port=8501."
        )
    if config_file and base_path:
        logger.info("--model_config_file takes the place of --model_base_path and --model_name.")
    config.check_start(config.configured_models(name, base_path, config_file), early_labels)
    is_local = ipaddress.ip_address(config.check_ports(host, port, rest_port or None)).is_loopback
    if not (is_local or keys_file) and (rest_port or not verifies_clients):
        way = " over REST, which asks for no certificate" if verifies_clients else ""
        if not allow_anyone:
            raise UserError(
                f"Anyone who can reach {host} could use this server{way}. Give it --api_keys_file, "
                "or pass --allow_unauthenticated if anyone may call."
            )
        logger.warning(f"Anyone who can reach {host} can use this server{way}.")

    return_tensor_memory()
    _log_to_stderr()
    from keras_transformer.server.app import Server

    _shorten_collections()
    Server(name, base_path, host=host, port=port, **options).run_until_signalled()


def _channel_arguments(text: str) -> dict[str, int | str]:
    """Parse `a=1,b=two`. As in TF Serving, a value that is a 32-bit integer is passed as one."""
    arguments: dict[str, int | str] = {}
    for pair in filter(None, text.split(",")):
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not (name and equals):
            raise UserError(f"--grpc_channel_arguments takes NAME=VALUE pairs with commas, not '{pair}'.")
        is_number = value.removeprefix("-").isdecimal() and len(value) < 12 and abs(int(value)) < 2**31
        arguments[name] = int(value) if is_number else value
    return arguments


@cache  # it runs once, before the first SavedModel is loaded
def _start_tensorflow(intra_op: int, inter_op: int) -> None:
    import_frameworks()
    warn_of_too_new_gpu()
    import tensorflow as tf

    # The process has one thread pool of each kind, whose size is fixed when the first op runs.
    if intra_op:
        tf.config.threading.set_intra_op_parallelism_threads(intra_op)
    if inter_op:
        tf.config.threading.set_inter_op_parallelism_threads(inter_op)
    _shorten_collections()


def _shorten_collections() -> None:
    """A garbage collection pauses every request. Collect seldom, and skip all that has been imported."""
    gc.set_threshold(50_000)
    gc.freeze()


def _log_to_stderr() -> None:
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "3") == "3":  # `import_frameworks` has the same rule.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # The log has its own copy of stderr, which is muted while TensorFlow is imported for a new version.
    handler = logging.StreamHandler(os.fdopen(os.dup(2), "w", errors="backslashreplace"))
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("keras_transformer.server")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
