"""Peak memory and time of `keras-transformer corpus` on a large TMX. Linux and macOS.

    python pipelines/benchmarks/tmx_memory.py [--megabytes 500]

The file is generated in the temporary folder and deleted afterwards.
"""

import argparse
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_HEAD = '<?xml version="1.0" encoding="UTF-8"?>\n<tmx version="1.4">\n<header srclang="en-US"/>\n<body>\n'
_UNIT = """<tu tuid="{number}" creationdate="20240201T120000Z" creationid="translator">
  <prop type="x-project">Manual</prop>
  <tuv xml:lang="en-US"><seg>{source} <bpt i="1">&lt;b&gt;</bpt>{number}<ept i="1">&lt;/b&gt;</ept>.</seg></tuv>
  <tuv xml:lang="de-DE"><seg>{target} <bpt i="1">&lt;b&gt;</bpt>{number}<ept i="1">&lt;/b&gt;</ept>.</seg></tuv>
</tu>
"""  # noqa: E501
_ENGLISH = "the dog runs over a green field while two children watch from their window"
_GERMAN = "der Hund läuft über eine grüne Wiese während zwei Kinder aus ihrem Fenster zusehen"


def write_tmx(path: Path, size: int) -> int:
    """At least `size` bytes of units, all different, as a translation tool exports them. Returns how many."""
    generator = random.Random(0)
    english, german = _ENGLISH.split(), _GERMAN.split()
    count = 0
    with path.open("wb") as file:
        written = file.write(_HEAD.encode())
        while written < size:
            count += 1
            length = generator.randint(5, 30)
            source, target = (" ".join(generator.choices(words, k=length)) for words in (english, german))
            written += file.write(_UNIT.format(number=count, source=source, target=target).encode())
        file.write(b"</body>\n</tmx>\n")
    return count


def count_pairs(path: Path) -> int:
    command = [sys.executable, "-m", "keras_transformer", "corpus", "--corpus", str(path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        count = sum(1 for _ in process.stdout)
    if process.returncode:
        sys.exit(process.returncode)
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=500)
    megabytes = parser.parse_args().megabytes
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "memory.tmx"
        units = write_tmx(path, megabytes * 10**6)
        started = time.perf_counter()
        pairs = count_pairs(path)
        seconds = time.perf_counter() - started
    if pairs != units:
        sys.exit(f"{units:,} units were written, but {pairs:,} pairs were read.")
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"{megabytes} MB, {pairs:,} pairs: peak resident memory {peak / 10**6:.0f} MB, "
        f"{seconds:.0f} s ({usage.ru_utime + usage.ru_stime:.0f} s of CPU)"
    )


if __name__ == "__main__":
    main()
