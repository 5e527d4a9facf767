"""What stands in for a model, where a test hands a document its translations."""

from keras_transformer.documents.segments import Anchor, Close, Open, Verbatim, joined

HOSTILE = [
    "<b>",
    "</w:t>",
    "&amp;",
    "&",
    "]]>",
    "<!--",
    '"',
    "\0",
    "\x0b",
    "\ud800",
    "\uffff",
    "\r\n",
    "\t",
    "東京 ",
]


def shown(content):
    """A segment as one string: <tags>, ^ for an anchor and $ for a verbatim."""
    signs = {Open: "<", Close: ">", Anchor: "^", Verbatim: "$"}
    return "".join(signs.get(type(part), part) for part in content)


def shouted(content):
    return tuple(part.upper() if isinstance(part, str) else part for part in content)


def scrambled(content, rng, hostile=HOSTILE):
    """Hostile prose, and the marks in any order that keeps each inside the same tags."""
    levels = [[]]
    for part in (*content, None):
        if isinstance(part, Open):
            levels.append([])
        elif isinstance(part, Anchor | Verbatim):
            levels[-1].append([part])
        elif not isinstance(part, str):
            groups = [*levels.pop(), ["Wort"], *([rng.choice(hostile)] for _ in range(rng.randint(0, 6)))]
            rng.shuffle(groups)
            inside = [one for group in groups for one in group]
            if part is None:
                return joined(inside)
            levels[-1].append([Open(part.id), *inside, part])
    raise AssertionError("the tags do not nest")


def backwards(content):
    """The parts in reverse order."""
    turned = {Open: Close, Close: Open}
    return tuple(turned[type(part)](part.id) if type(part) in turned else part for part in reversed(content))


def rendered(document, reword):
    return document.render([reword(segment.content) for segment in document.segments])
