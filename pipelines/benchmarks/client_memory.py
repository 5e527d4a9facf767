"""Peak memory and time of a program that has `serve` translate one sentence. Linux and macOS.

    python pipelines/benchmarks/client_memory.py EXPORT [--python OTHER_VENV/bin/python] [--repeats 5]

This Python runs the server, on the base path EXPORT. `--python` runs the clients, so it may be one without
TensorFlow. Each client is a new process, timed from its start to its exit.
"""

# Only the standard library: on Linux, a child's peak memory starts at its parent's.
import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_TEXTS = {"text": "A dog runs in the park.", "html": "<p>A <b>dog</b> runs in the park.</p>"}
_CLIENT = """
import sys
from keras_transformer import Client

with Client(sys.argv[1], "model") as client:
    print(*client.translate([sys.argv[2]], format=sys.argv[3]))
"""


@contextmanager
def serve(base_path: Path, log: Path) -> Iterator[str]:
    """Gives the server's address."""
    flags = ["--model_name=model", f"--model_base_path={base_path}", "--port=0"]
    command = [sys.executable, "-m", "keras_transformer", "serve", *flags]
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr) as process:
        try:
            while not (found := re.search(r"over gRPC at (\S+)\n", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.2)
            yield found[1]
        finally:
            process.terminate()


def measure(command: list[str], folder: Path) -> tuple[float, float, float, str]:
    """Its peak megabytes, seconds, seconds of CPU and output."""
    started = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, encoding="utf-8") as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        sys.exit("A client failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return peak / 10**6, seconds, usage.ru_utime + usage.ru_stime, output.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("export", type=Path)
    parser.add_argument("--python", type=Path, default=Path(sys.executable))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    python = str(arguments.python.absolute())
    with tempfile.TemporaryDirectory() as work, serve(arguments.export, Path(work, "log")) as address:
        print("| Program | Format | Peak MB | Median seconds | Of CPU | Output |\n|---|---|---|---|---|---|")
        for kind, text in _TEXTS.items():
            file = Path(work, "input.html" if kind == "html" else "input.txt")
            file.write_text(text)
            programs = {
                "Client": ["-c", _CLIENT, address, text, kind],
                "translate --server": [
                    "-m",
                    "keras_transformer",
                    "translate",
                    "model",
                    str(file),
                    "--server",
                    address,
                ],
            }
            for name, words in programs.items():
                runs = [measure([python, *words], Path(work)) for _ in range(arguments.repeats)]
                peaks, seconds, cpu, outputs = zip(*runs, strict=True)
                times = f"{statistics.median(seconds):.2f} | {statistics.median(cpu):.2f}"
                print(f"| `{name}` | {kind} | {max(peaks):.0f} | {times} | {outputs[0]} |", flush=True)


if __name__ == "__main__":
    main()
