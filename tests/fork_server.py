"""Runs Python programs in forks of a process that has already imported TensorFlow and Keras.

Importing the two takes seconds, and the tests run about a hundred programs. The server imports them once and
runs no op, so it has no devices and no thread pools yet. It imports neither our package nor tensorflow-text:
each program does that for itself, as it would in a new interpreter.

    python fork_server.py serve ADDRESS             listens on a Unix socket until its stdin closes
    python fork_server.py run ADDRESS ARGUMENTS     does what `python ARGUMENTS` does

`run` is a small client that stands in for the program. It lends the fork its standard streams, folder and
environment, forwards signals, and ends as the fork ended. If the program's start-up could differ from the
server's, the client turns into a new interpreter instead.
"""

import contextlib
import gc
import importlib
import json
import os
import re
import runpy
import select
import signal
import socket
import sys
import threading
import types
from pathlib import Path

STREAMS = [0, 1, 2]
FORWARDED_SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
REFUSED = "refused"

# Variables that Python, the frameworks or the libraries that they import read only once, as they start.
_READ_AT_START = re.compile(
    r"(TF|KERAS|XLA|JAX|CUDA|OMP|ONEDNN|DNNL|OPENBLAS|LC|LD|XDG)_(?!TRANSFORMER_)|PYTHON(?!PATH$)|MPL|LANG|HOME$"
)


def can_fork(arguments):
    """Whether `python ARGUMENTS` is our command, or a script that leaves its own start-up alone.

    A script that mentions `sys.modules` hides a module or checks what was imported, and one that mentions
    `environ` may configure a framework. Neither works once the frameworks are loaded.
    """
    match arguments:
        case ["-m", module, *_]:
            return module == "keras_transformer"
        case ["-c", source, *_]:
            pass
        case [path, *_] if Path(path).is_file():
            source = Path(path).read_text(encoding="utf-8")
        case _:
            return False
    return not re.search(r"\b(modules|meta_path|environ)\b", source)


def start_up_settings(environment):
    return {name: value for name, value in environment.items() if _READ_AT_START.match(name)}


def run(address, arguments):
    status = _ask_server(address, arguments) if can_fork(arguments) else REFUSED
    if status == REFUSED:
        os.execv(sys.executable, [sys.executable, *arguments])
    if status < 0:  # a signal ended the program, so the same one ends its stand-in
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def _ask_server(address, arguments):
    """The program's exit status, or REFUSED."""
    request = {"arguments": arguments, "folder": str(Path.cwd()), "environment": dict(os.environ)}
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"\0"], STREAMS)
        _send(connection, request)
        for number in FORWARDED_SIGNALS:
            signal.signal(number, lambda number, frame: _send(connection, number))
        return json.loads(connection.makefile().readline())


def _send(connection, message):
    connection.sendall(json.dumps(message).encode() + b"\n")


def serve(address):
    """Returns only in a fork, with the request that the fork is to carry out."""
    settings = start_up_settings(os.environ)
    _import_frameworks()
    listener = socket.create_server(address, family=socket.AF_UNIX)
    print("ready", flush=True)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that supervisors need no waiting for
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return _supervise(connection, settings)
        connection.close()
    os._exit(0)


def _import_frameworks():
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # as the command does before it imports them
    gc.disable()
    for name in ("tensorflow", "keras"):
        importlib.import_module(name)
    gc.freeze()  # or each fork would copy all of these objects at its first collection
    gc.set_threshold(50_000)  # as the command does, since tracing makes millions of lasting objects
    gc.enable()


def _supervise(connection, settings):
    """Forks again, and returns the request in the child. The parent reports how the child ended."""
    _, streams, _, _ = socket.recv_fds(connection, 1, len(STREAMS))
    messages = connection.makefile()
    request = json.loads(messages.readline())
    if start_up_settings(request["environment"]) != settings:
        _send(connection, REFUSED)
        os._exit(0)

    program = os.fork()
    if program == 0:
        messages.close()
        connection.close()
        for received, standard in zip(streams, STREAMS, strict=True):
            os.dup2(received, standard)
            os.close(received)
        return request

    def forward_signals():
        with contextlib.suppress(ConnectionError):
            for line in messages:
                os.kill(program, json.loads(line))
        os.kill(program, signal.SIGKILL)  # the client was killed

    for received in streams:
        os.close(received)
    threading.Thread(target=forward_signals, daemon=True).start()
    try:
        _send(connection, os.waitstatus_to_exitcode(os.waitpid(program, 0)[1]))
    finally:
        os._exit(0)


def carry_out(arguments, folder, environment):
    """Does what Python's command line would. The program then ends through Python's usual shutdown."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["numpy"].random.seed()  # Python's own `random` reseeds at a fork, and NumPy's does not
    sys.path[:0] = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path]
    match arguments:
        case ["-m", module, *rest]:
            sys.path.insert(0, folder)
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", source, *rest]:
            sys.path.insert(0, "")
            sys.argv = ["-c", *rest]
            main = sys.modules["__main__"] = types.ModuleType("__main__")
            exec(compile(source, "<string>", "exec"), vars(main))
        case [path, *_]:
            sys.path.insert(0, str(Path(path).resolve().parent))
            sys.argv = arguments
            runpy.run_path(path, run_name="__main__")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["run", address, *arguments]:
            run(address, arguments)
        case ["serve", address]:
            del sys.path[0]  # this folder, whose names must not hide a program's modules
            carry_out(**serve(address))
