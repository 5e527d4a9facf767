"""Real programs' catalogues, emptied and filled again by the `translate` command, and judged by msgfmt.

    python pipelines/benchmarks/catalogues.py MODEL FOLDER [--messages 500] [--to pl] [--beam 1]

FOLDER has a folder of translated PO files for each program. `--messages` empties only so many of each
program, drawn at random. `--to` makes templates of the entries with a plural instead, for that language.

msgunfmt drops the flags that make msgfmt compare placeholders. So each message gets the first format flag
under which msgfmt accepts the translators' own work. Access keys and placeholders are counted likewise: only
where the translators kept them.
"""

import argparse
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import polib

FORMATS = {
    "python-format": r"%\(\w+\)",
    "kde-format": r"%\d(?![\d$.]*[$a-z])",
    "c-format": r"%(\d\$)?[\d.]*[a-z]",
}
PLACEHOLDER = re.compile(r"%(?:\(\w+\)[a-z]|[A-Z]{3,}\w*|[\d.]*l*[sduif]|\d)|\$\(\w+\)|\{\w+\}|</\w+>")
FAULT = re.compile(r"^[^:\n]+:(\d+): (?!warning)", re.MULTILINE)


def texts(entry: polib.POEntry) -> list[str]:
    return list(entry.msgstr_plural.values()) or [entry.msgstr]


def faults(path: Path) -> list[int]:
    """The lines that `msgfmt -c` rejects. Without --use-fuzzy it would not look at the new entries."""
    command = ["msgfmt", "-c", "--use-fuzzy", "-o", path.with_suffix(".mo"), path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return [int(line) for line in FAULT.findall(result.stderr)] or [0] if result.returncode else []


def flagged(path: Path, scratch: Path) -> polib.POFile:
    catalogue = polib.pofile(str(path), wrapwidth=0)
    for entry in catalogue:
        found = (flag for flag, sign in FORMATS.items() if re.search(sign, entry.msgid + entry.msgid_plural))
        entry.flags = entry.flags or list(found)[:1]
    catalogue.save(str(scratch))
    lines = faults(scratch)
    starts = [entry.linenum for entry in polib.pofile(str(scratch))] if lines else []
    for line in lines:
        catalogue[max(sum(start <= line for start in starts) - 1, 0)].flags = []
    return catalogue


def empty(program: Path, folder: Path, args: argparse.Namespace) -> dict[tuple, list[str]]:
    """Write a program's catalogues with entries to fill, and return what the translators had there."""
    folder.mkdir(parents=True)
    catalogues = {
        path.name: flagged(path, folder.parent.parent / "a.po") for path in sorted(program.glob("*.po"))
    }
    entries = [
        (name, one) for name, own in catalogues.items() for one in own if one.msgid_plural or not args.to
    ]
    chosen = random.Random(0).sample(entries, min(args.messages or len(entries), len(entries)))
    human = {(name, entry.msgctxt, entry.msgid): texts(entry) for name, entry in chosen}
    for _, entry in chosen:
        entry.msgstr, entry.msgstr_plural = "", dict.fromkeys(entry.msgstr_plural, "")
    for name in {name for name, _ in chosen}:
        catalogue = catalogues[name]
        if args.to:
            catalogue[:] = [entry for entry in catalogue if not any(texts(entry))]
            catalogue.metadata |= {"Language": "", "Plural-Forms": "nplurals=INTEGER; plural=EXPRESSION;"}
        catalogue.save(str(folder / name))
    return human


def judge(folder: Path, human: dict[tuple, list[str]], show: bool) -> Counter[str]:
    counts = Counter[str]()
    for path in sorted(folder.glob("*.po")):
        counts["rejected by msgfmt"] += len(faults(path))
        for entry in polib.pofile(str(path)):
            if (theirs := human.get((path.name, entry.msgctxt, entry.msgid))) is None:
                continue
            source, ours = entry.msgid_plural or entry.msgid, texts(entry)
            found = {"messages": True, "left": not all(ours)}
            if all(ours):
                keys = [sign for sign in "_&~" if source.count(sign) == theirs[-1].count(sign) == 1]
                keys = [sign for sign in keys if re.search(rf"{sign}\w", source) and ";" not in source]
                old, kept, new = (
                    sorted(PLACEHOLDER.findall(re.sub(r"%\d\$", "%", one)))
                    for one in (source, theirs[-1], ours[-1])
                )
                found |= {
                    "with a key": bool(keys),
                    "key lost": any(len(re.findall(rf"{sign}\w", ours[-1])) != 1 for sign in keys),
                    "with placeholders": bool(old) and old == kept,
                    "placeholder lost": old == kept != new,
                    "full stop added": source[-1].isalnum() and ours[-1].endswith("."),
                    "with 3 forms": len(ours) == 3,
                    "whose plurals differ": len(ours) == 3 and ours[1] != ours[2],
                }
            counts.update(name for name, holds in found.items() if holds)
            if show and (
                wrong := [name for name in found if found[name] and re.search("left|lost|added", name)]
            ):
                print(f"  {', '.join(wrong)}: {source!r} -> {ours}")
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--messages", type=int)
    parser.add_argument("--to")
    parser.add_argument("--show", action="store_true", help="print the messages that are left or faulty")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the catalogues")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = args.keep or Path(scratch)
        programs = sorted(path for path in args.folder.iterdir() if path.is_dir())
        human = {program.name: empty(program, root / "in" / program.name, args) for program in programs}
        command = [sys.executable, "-m", "keras_transformer", "translate", args.model, root / "in"]
        subprocess.run(
            [*command, "-o", root / "out", *(["--to", args.to] if args.to else []), *flags], check=True
        )
        counts = {name: judge(root / "out" / name, own, args.show) for name, own in human.items()}
    counts["all"] = sum(counts.values(), Counter())
    for name, own in counts.items():
        faulty = {"left": 0, "rejected by msgfmt": 0, "key lost": 0, "placeholder lost": 0}
        print(
            f"{name}: {', '.join(f'{count:,} {what}' for what, count in ({**own, **faulty} | own).items())}"
        )


if __name__ == "__main__":
    main()
