"""Finding out whether an address can be listened on, and if not, why: gRPC only says that it failed."""

import errno
import socket

from keras_transformer.errors import UserError


def check_ports(host: str, port: int, rest_port: int | None) -> str:
    """Return `host` as one IP address. Given a name with two, gRPC is content if either is free."""
    if rest_port:
        if rest_port == port:
            raise UserError(f"--port and --rest_api_port are both {port}. Give each its own.")
        _check(host, rest_port, "--rest_api_port")
    return _check(host, port, "--port")


def _check(host: str, port: int, flag: str) -> str:
    if not 0 <= port <= 65535:
        raise UserError(f"There is no port {port}. Give {flag} a number from 0 to 65535.")
    try:
        candidates = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(candidates, key=lambda candidate: candidate[0] != socket.AF_INET)
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        raise UserError(_explain(host, port, flag, error)) from None
    return str(address[0])


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _explain(host: str, port: int, flag: str, error: Exception) -> str:
    number = getattr(error, "errno", None)
    if number == errno.EADDRINUSE:
        return (
            f"Port {port} on {host} is already in use. "
            f"Stop the program that has it, or choose another with {flag}."
        )
    if number == errno.EACCES:
        return f"This user may not listen on port {port}. Choose one above 1023 with {flag}."
    return (
        f"Cannot listen on '{host}', which is not an address of this machine. "
        "Use --host=127.0.0.1 for local clients, or --host=0.0.0.0 for all."
    )
