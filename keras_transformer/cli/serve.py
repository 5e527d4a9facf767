"""The `serve` command."""

import logging
from typing import Annotated

import typer

from keras_transformer.cli.startup import import_frameworks
from keras_transformer.errors import UserError
from keras_transformer.server.layout import check_base_path
from keras_transformer.server.ports import check_address

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def serve(
    model_base_path: Annotated[
        str, typer.Option("--model_base_path", metavar="PATH", help="The folder that `export` wrote to.")
    ],
    model_name: Annotated[
        str, typer.Option("--model_name", metavar="NAME", help="The name that clients ask for.")
    ] = "default",
    port: Annotated[int, typer.Option(metavar="N", help="The gRPC port; 0 picks a free one.")] = 8500,
    host: Annotated[
        str, typer.Option(metavar="HOST", help="Where to listen; 0.0.0.0 lets other machines in.")
    ] = "127.0.0.1",
    poll_seconds: Annotated[
        int,
        typer.Option(
            "--file_system_poll_wait_seconds",
            metavar="N",
            help="Seconds between looks for new versions; 0 looks once.",
        ),
    ] = 1,
    warm_up: Annotated[
        str,
        typer.Option(
            "--enable_model_warmup",
            metavar="BOOL",
            help="Run a version's warm-up requests before serving it.",
        ),
    ] = "true",
) -> None:
    """Serve an exported model over TF Serving's gRPC protocol.

    The highest version is served, and --file_system_poll_wait_seconds says how soon a new one is noticed.
    """
    # These are checked before TensorFlow's slow import.
    if warm_up.lower() not in _BOOLEANS:
        raise UserError(f"--enable_model_warmup takes =true or =false, not '{warm_up}'.")
    if poll_seconds < 0:
        raise UserError(f"--file_system_poll_wait_seconds is {poll_seconds}. Give 0 (look once) or more.")
    check_base_path(model_base_path)
    check_address(host, port)

    import_frameworks()
    from keras_transformer.server.app import Server

    _log_to_stderr()
    Server(
        model_name,
        model_base_path,
        host=host,
        port=port,
        poll_seconds=poll_seconds,
        warm_up=_BOOLEANS[warm_up.lower()],
    ).run_until_signalled()


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("keras_transformer.server")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
