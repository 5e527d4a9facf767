"""Translations of segments that need no model, for the tests of subtitles and catalogues."""

from keras_transformer.documents.file import DocumentFile
from keras_transformer.documents.segments import Close, Open, joined


def opened(kind, content, languages=("en", "de")):
    saved = DocumentFile.read(kind, [content if isinstance(content, bytes) else content.encode()], "doc")
    return saved, saved.open(languages)


def translated(kind, content, model):
    """The new file. `model` maps a segment's content to its translation, or to one string."""
    saved, document = opened(kind, content)
    results = [model(segment.content) for segment in document.segments]
    results = [joined([result] if isinstance(result, str) else result) for result in results]
    kept = [result if document.fits(index, result) else None for index, result in enumerate(results)]
    return saved.render(document, kept).decode()


def contents(kind, content):
    """Each segment as a string, with the initial of each mark's class in brackets."""
    return [
        "".join(part if isinstance(part, str) else f"[{type(part).__name__[0]}]" for part in segment.content)
        for segment in opened(kind, content)[1].segments
    ]


def upper(content):
    return [part.upper() if isinstance(part, str) else part for part in content]


def writing(*template):
    """A model that gives these parts. A number is the segment's mark at that position."""

    def model(content):
        marks = [part for part in content if not isinstance(part, str)]
        return [marks[part] if isinstance(part, int) else part for part in template]

    return model


def scrambled(content, generator, words):
    """The marks shuffled within their tags, amid a random choice of `words`."""
    stack = [[]]
    for part in content:
        if isinstance(part, Open):
            stack.append([])
        elif isinstance(part, Close):
            inner = _mixed(stack.pop(), generator, words)
            stack[-1].append([Open(part.id), *inner, part])
        elif not isinstance(part, str):
            stack[-1].append([part])
    return _mixed(stack[0], generator, words)


def _mixed(items, generator, words):
    items += [
        [word + generator.choice(["", " ", " "])]
        for word in generator.choices(words, k=generator.randint(1, 4))
    ]
    generator.shuffle(items)
    return [part for item in items for part in item]
