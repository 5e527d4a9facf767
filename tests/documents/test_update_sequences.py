"""Random histories of a source and its output, in every format. No person's text is ever lost.

Each paragraph has a word of its own, and each edit another, so the output can be judged by its words alone.
"""

import errno
import io
import itertools
import json
import random
import re
from pathlib import Path
from xml.etree import ElementTree

import docx
import polib
import pytest

from keras_transformer import atomic
from keras_transformer.documents.updates.record import Record
from keras_transformer.errors import UserError
from tests.documents.updating import write

pytestmark = pytest.mark.quick

WORDS = "river stone green walks under bright morning people never bring small houses across quiet".split()  # noqa: SIM905


def markdown(items):
    leads = {0: "\n## ", 1: "- ", 2: "\n> "}
    return "".join(
        leads.get(key % 6, "\n") + text + "\n" + "\n" * (key % 6 == 1) for key, text in items
    ).lstrip()


def cues(items, mark, header=""):
    timed = (
        f"00:{key // 60:02}:{key % 60:02}{mark}000 --> 00:{key // 60:02}:{key % 60:02}{mark}900"
        for key, _ in items
    )
    return header + "\n".join(
        f"{n}\n{time}\n{one[1]}\n" for n, (time, one) in enumerate(zip(timed, items, strict=True), 1)
    )


def word(items):
    document, data = docx.Document(), io.BytesIO()
    for _, text in items:
        document.add_paragraph(text)
    document.save(data)
    return data.getvalue()


def nested(items):
    messages = {"list": [text for key, text in items if key % 3 == 0]}
    for key, text in items:
        if key % 3:
            messages.setdefault(f"group{key % 2}", {})[f"key{key}"] = text
    return json.dumps(messages, indent=2)


FORMATS = {
    "a.md": markdown,
    "a.html": lambda items: (
        "<div>" + "".join(f"<p>{text}</p>" + "\n" * (key % 2) for key, text in items) + "</div>"
    ),
    "a.txt": lambda items: "".join(f"{text}\n" for _, text in items),
    "a.srt": lambda items: cues(items, ","),
    "a.vtt": lambda items: cues(items, ".", "WEBVTT\n\n"),
    "en.json": nested,
    "a.po": lambda items: (
        'msgid ""\nmsgstr "Language: de\\n"\n'
        + "".join(f'\nmsgctxt "{key}"\nmsgid "{text}"\nmsgstr ""\n' for key, text in items)
    ),
    "a.xlf": lambda items: (
        '<xliff version="1.2"><file original="a" source-language="en"><body>\n'
        + "".join(f'<trans-unit id="{key}"><source>{text}</source></trans-unit>\n' for key, text in items)
        + "</body></file></xliff>"
    ),
    "a.xliff": lambda items: (
        '<xliff version="2.0" srcLang="en"><file id="f">\n'
        + "".join(
            f'<unit id="{key}"><segment><source>{text}</source></segment></unit>\n' for key, text in items
        )
        + "</file></xliff>"
    ),
    "a.docx": word,
}
ADDITIONS = {
    "a.md": lambda text, own: f"{text}\n\n{own}\n",
    "a.html": lambda text, own: text.replace("</p>", f"</p><p>{own}</p>", 1),
    "a.txt": lambda text, own: f"{own}\n{text}",
    "a.srt": lambda text, own: f"{text}\n99\n01:00:00,000 --> 01:00:01,000\n{own}\n",
    "en.json": lambda text, own: text.replace("{", f'{{"{own.split()[-1][::-1]}": "{own}", ', 1),
    "a.po": lambda text, own: text.replace("\nmsgctxt", f"\n# {own}\nmsgctxt", 1),
    "a.xlf": lambda text, own: text.replace("</trans-unit>", f"<note>{own}</note></trans-unit>", 1),
}
READERS = {
    ".json": json.loads,
    ".po": polib.pofile,
    ".xlf": ElementTree.fromstring,
    ".xliff": ElementTree.fromstring,
}


class History:
    def __init__(self, runs, monkeypatch, name, seed):
        self.runs, self.monkeypatch, self.name, self.random = runs, monkeypatch, name, random.Random(seed)
        self.folder, self.output = Path(f"en{seed}"), Path(f"de{seed}", name)
        self.numbers = itertools.count(1)
        self.items = [self.new_item() for _ in range(6)]
        self.written = []  # the word of each edit by a person
        self.has_edits = set()  # the keys of the paragraphs that people have edited
        self.translated = set()
        self.keys = {}
        self.save()

    def unique(self, start):
        return start + "".join("abcdefghij"[int(digit)] for digit in f"{next(self.numbers):04}")

    def new_item(self):
        return next(self.numbers), f"The {' '.join(self.random.sample(WORDS, 5))} {self.unique('zq')}."

    def save(self):
        self.keys |= {text.split()[-1].upper(): key for key, text in self.items}
        content = FORMATS[self.name](self.items)
        write({self.folder / self.name: "", self.folder / "other.md": "Another page.\n"})
        (self.folder / self.name).write_bytes(content if isinstance(content, bytes) else content.encode())

    def text(self):
        if self.name == "a.docx":
            return "\n".join(paragraph.text for paragraph in docx.Document(self.output).paragraphs)
        text = self.output.read_text()
        READERS.get(self.output.suffix, str)(text)
        return text

    def edit_source(self):
        index, step = self.random.randrange(len(self.items)), self.random.randrange(4)
        key, text = self.items[index]
        if step == 0:
            self.items[index] = key, f"{text.rpartition(' ')[0]} {self.unique('zq')}."
        elif step == 1 and len(self.items) > 3:
            del self.items[index]
        elif step == 2:
            self.items.insert(self.random.randrange(len(self.items)), self.items.pop(index))
        else:
            self.items.insert(index, self.new_item())
        self.save()

    def edit_output(self):
        own = f"Von Hand {self.unique('mine')}"
        found = list(re.finditer(r"THE [A-Z ]+ (ZQ[A-J]{4}\.)", text := self.text()))
        if self.name in ADDITIONS and (not found or self.random.random() < 0.2):
            self.output.write_text(ADDITIONS[self.name](text, own))
        elif found:
            old = self.random.choice(found)
            new = self.random.choice([f"{own}.", f"{old[0][:-8]} {own}."])
            self.has_edits.add(self.keys[old[1]])
            if self.name == "a.docx":
                document = docx.Document(self.output)
                next(one for one in document.paragraphs if old[0] in one.text).text = new
                document.save(self.output)
            else:
                self.output.write_text(text.replace(old[0], new, 1))
        if own in self.text():
            self.written.append(own)

    def interrupt(self):
        """The server is lost, or else the disk is full or Ctrl-C comes at one of the run's writes."""
        left, error = (
            self.random.randrange(6),
            self.random.choice([KeyboardInterrupt(), OSError(errno.ENOSPC, "Full")]),
        )

        def failing(function):
            def run(*arguments, **options):
                nonlocal left
                if (left := left - 1) == -1:
                    raise error
                return function(*arguments, **options)

            return run

        with self.monkeypatch.context() as patch:
            if self.random.random() < 0.3:
                self.runs.calls_left = 0
            else:
                patch.setattr(Record, "_append", failing(Record._append))
                patch.setattr(atomic, "_flush", failing(atomic._flush))
            try:
                self.runs(self.folder, "-o", self.output.parent, status=None)
            except (UserError, OSError) as stopped:
                assert "Full" in str(stopped) or "went away" in str(stopped)
        self.runs.calls_left = None

    def run(self):
        self.runs(self.folder, "-o", self.output.parent)
        assert self.translated.isdisjoint(self.runs.asked)
        self.translated.update(self.runs.asked)
        text = self.text()
        self.runs(self.folder, "-o", self.output.parent, "--report", "report.jsonl")
        assert (self.text(), self.runs.asked) == (text, [])

    def check(self, is_up_to_date):
        text = self.text()
        assert [text.count(own) for own in self.written] == [1] * len(self.written)
        if is_up_to_date:
            reviewed = "".join(
                line for line in Path("report.jsonl").read_text().splitlines() if '"review"' in line
            )
            for key, source in self.items:
                assert text.count(source.upper()) == 1 or key in self.has_edits or source in reviewed


@pytest.mark.parametrize("name", FORMATS)
def test_no_persons_text_is_ever_lost(runs, monkeypatch, name):
    monkeypatch.setattr(atomic.os, "fsync", lambda _: None)  # It would take most of the time.
    for seed in range(2 if name == "a.docx" else 8):
        history = History(runs, monkeypatch, name, seed)
        history.run()
        steps = [history.edit_source, history.edit_output, history.interrupt, history.run]
        for step in [*history.random.choices(steps, [4, 4, 2, 2], k=30), history.run]:
            step()
            history.check(step == history.run)
        assert history.written
