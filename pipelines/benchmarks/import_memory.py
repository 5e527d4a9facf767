"""Peak memory of `import`, beside the size of the weights that it writes. Linux only.

python pipelines/benchmarks/import_memory.py google-t5/t5-small facebook/bart-base
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

START_KERAS = "from keras_transformer import Transformer, Translator"
FROM_PYTHON = f"import sys; {START_KERAS}; Translator.from_pretrained(sys.argv[1]).save(sys.argv[2])"


def peak_megabytes(*arguments: str) -> float:
    """The largest resident set of `python ARGUMENTS`."""
    process = subprocess.Popen([sys.executable, *arguments])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"python {' '.join(arguments)} failed.")
    return usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="Names on Hugging Face, or folders.")
    models = parser.parse_args().models
    print(f"Keras alone: {peak_megabytes('-c', START_KERAS):.0f} MB")
    for name in models:
        with tempfile.TemporaryDirectory() as folder:
            command = peak_megabytes("-m", "keras_transformer", "import", name, "--out", f"{folder}/a")
            python = peak_megabytes("-c", FROM_PYTHON, name, f"{folder}/b")
            weights = next(Path(folder, "a").glob("weights-*")).stat().st_size / 1e6
        print(
            f"{name}: weights {weights:.0f} MB, the command {command:.0f} MB, "
            f"from_pretrained and save {python:.0f} MB"
        )


if __name__ == "__main__":
    main()
