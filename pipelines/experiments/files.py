"""Where the experiments write, and the forms that they share."""

import argparse
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a toy run, which shows only that all works")
    parser.add_argument("--redraw", action="store_true", help="only make the table and picture again")
    parser.add_argument(
        "--out", type=Path, help="default: pipelines/experiments/results; runs/quick if quick"
    )
    return parser


def folder(arguments: argparse.Namespace) -> Path:
    out = arguments.out or (Path("runs/quick") if arguments.quick else RESULTS)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"Cannot make the folder {out}: {error.strerror}. Give another --out.") from None
    return out


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def read(path: Path) -> dict[str, dict[str, Any]]:
    """Results by name; none if the file does not exist."""
    try:
        results = json.loads(path.read_bytes()) if path.exists() else {}
        if not (isinstance(results, dict) and all(isinstance(one, dict) for one in results.values())):
            raise ValueError("it does not hold results by name")
    except ValueError as error:
        raise SystemExit(f"{path} is damaged: {error}. Restore it, or delete it to start again.") from None
    return results


def write(path: Path, results: dict[str, dict[str, Any]]) -> None:
    """One result a line, and all or nothing."""
    lines = (f"{json.dumps(name)}: {json.dumps(result, allow_nan=False)}" for name, result in results.items())
    scratch = path.with_suffix(".partial")
    scratch.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    scratch.replace(path)


def announce(path: Path) -> None:
    print(f"The results are in {path}, with the table and the picture beside it.", file=sys.stderr)


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
