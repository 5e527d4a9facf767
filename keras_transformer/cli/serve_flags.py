"""TF Serving's command line, where it is not like typer's."""

from typing import Any

from typer.core import TyperCommand

from keras_transformer.errors import UserError
from keras_transformer.progress import say

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}

# They tune what this server does not have, or turn on what is always on. No answer depends on them.
_IGNORED = (
    *("rest_api_num_threads", "grpc_max_threads", "num_load_threads", "num_unload_threads"),
    *("max_num_load_retries", "load_retry_interval_micros", "flush_filesystem_caches"),
    *("num_request_iterations_for_warmup", "remove_unused_fields_from_bundle_metagraph"),
    *("enable_grpc_healthcheck_service", "enable_profiler", "skip_initialize_tpu"),
    *("num_tflite_pools", "num_tflite_interpreters_per_pool"),
    *("xla_cpu_compilation_enabled", "xla_gpu_compilation_enabled", "enable_signature_method_name_check"),
)
# Ignoring these would withhold what was asked for. Each is accepted with the value that asks for nothing.
_REFUSED = {
    **dict.fromkeys(("grpc_socket_path", "platform_config_file", "mixed_precision"), ("",)),
    **dict.fromkeys(("tensorflow_session_config_file", "thread_pool_factory_config_file"), ("",)),
    **dict.fromkeys(("rest_api_enable_cors_support", "use_alts_credentials"), ("false", "0")),
    **dict.fromkeys(("prefer_tflite_model", "enable_per_model_batching_parameters"), ("false", "0")),
    "enable_serialization_as_tensor_content": ("false", "0"),
    "per_process_gpu_memory_fraction": ("0", "0.0"),
    "saved_model_tags": ("serve",),
}


class ServeCommand(TyperCommand):
    """Lets a boolean flag stand alone, and answers for the flags of TF Serving that `serve` does not have."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.rich_markup_mode = None  # its tables cut TF Serving's long flag names short
        super().format_help(ctx, formatter)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        switches = {param.opts[0] for param in self.params if param.metavar == "BOOL"}
        kept = []
        for word, following in zip(args, [*args[1:], ""], strict=False):
            flag, equals, value = word.partition("=")
            name = flag[2:] if flag.startswith("--") else ""
            if name in _IGNORED:
                say(f"{flag} has no effect on this server.")
            elif name in _REFUSED:
                if not equals or value.lower() not in _REFUSED[name]:
                    raise UserError(f"{flag} is not supported. Leave it out, or use the TF Serving image.")
            else:
                alone = word in switches and following.lower() not in _BOOLEANS
                kept.append(f"{word}=true" if alone else word)
        return super().parse_args(ctx, kept)


def boolean(flag: str, value: str) -> bool:
    if value.lower() not in _BOOLEANS:
        raise UserError(f"{flag} takes =true or =false, not '{value}'.")
    return _BOOLEANS[value.lower()]


def channel_arguments(text: str) -> dict[str, int | str]:
    """`a=1,b=two`. As in TF Serving, a value that is a 32-bit integer is passed as one."""
    arguments: dict[str, int | str] = {}
    for pair in filter(None, text.split(",")):
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not (name and equals):
            raise UserError(f"--grpc_channel_arguments takes NAME=VALUE pairs with commas, not '{pair}'.")
        is_number = value.removeprefix("-").isdecimal() and len(value) < 12 and abs(int(value)) < 2**31
        arguments[name] = int(value) if is_number else value
    return arguments
