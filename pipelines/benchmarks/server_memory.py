"""The memory of `serve` once it has answered over gRPC, REST and /translate. Linux only.

    python pipelines/benchmarks/server_memory.py EXPORT [--python VENV/bin/python]
        [--other-python VENV/bin/python] [--other-checkout FOLDER]

EXPORT is a base path. `--python` runs the server, so it may be one without TensorFlow. With either of the
last two flags, a second server is measured after the first, for comparison.
"""

import argparse
import json
import re
import tempfile
import time
import urllib.request
from pathlib import Path

import load

_TEXT = "A dog runs in the park."


def post(server: load.Served, path: str, body: dict) -> dict:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{server.rest_port}{path}", json.dumps(body).encode()) as response:
        return json.load(response)


def translations(server: load.Served, source: str, target: str) -> list[str]:
    """One sentence over each of the three routes."""
    return [
        server.predict(load.request([_TEXT])).outputs["translation"].string_val[0].decode(),
        post(server, "/v1/models/model:predict", {"instances": [_TEXT]})["predictions"][0]["translation"],
        post(server, "/translate", {"q": _TEXT, "source": source, "target": target})["translatedText"],
    ]


def measure(name: str, arguments: argparse.Namespace, python: Path | None, checkout: Path | None) -> None:
    began = time.perf_counter()
    python = python and python.absolute()  # not resolved: a venv's Python is a link to the system's
    with (
        tempfile.TemporaryDirectory() as work,
        load.serve(arguments.export, Path(work, "log"), python=python, checkout=checkout) as server,
    ):
        seconds = time.perf_counter() - began
        found = translations(server, *arguments.languages)
        process = Path("/proc", str(server.process.pid))
        peak = int(re.findall(r"VmHWM:\s*(\d+) kB", (process / "status").read_text())[0]) * 1024 / 1e6
        has_tensorflow = "libtensorflow" in (process / "maps").read_text()
        figures = f"{server.megabytes():,.0f} | {peak:,.0f} | {seconds:.1f}"
        print(
            f"| {name} | {figures} | {'yes' if has_tensorflow else 'no'} | {' / '.join(found)} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("export", type=Path)
    parser.add_argument("--languages", nargs=2, default=["en", "de"], help="for /translate")
    parser.add_argument("--python", type=Path)
    parser.add_argument("--other-python", type=Path)
    parser.add_argument("--other-checkout", type=Path)
    arguments = parser.parse_args()
    print("| Server | Resident MB | Peak MB | Seconds to start | TensorFlow loaded | Answers |")
    print("|---|---|---|---|---|---|")
    measure("This one", arguments, arguments.python, Path(__file__).resolve().parents[2])
    if arguments.other_python or arguments.other_checkout:
        measure("The other", arguments, arguments.other_python, arguments.other_checkout)


if __name__ == "__main__":
    main()
