"""From a word in a text to the dictionary forms that it may have, by its ending, and back.

A graph cannot call a lemmatiser, and none is needed: a guess counts only if a glossary has it. Stemmers join
too much, such as "note" and "not". engines/tensorflow/inflection.py does the same inside a graph.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import regex

from keras_transformer.languages.tags import primary

Changes = tuple[tuple[tuple[str, str], ...], ...]  # Steps, each with patterns and their replacements.

# Each rule has a dictionary form's ending, a colon, and the endings that may replace it. "-" is no ending.
_DOUBLED = "; ".join(f"{letter}: {letter * 2}ed {letter * 2}ing" for letter in "bdglmnprt")
_ENGLISH_VERBS = f"e: ed ing; -: ed ing; y: ied; {_DOUBLED}"
_RULES = {
    "en": "-: s; s: ses; x: xes; z: zes; ch: ches; sh: shes; o: oes; y: ies; lf: lves; is: es; ex: ices; "
    "ix: ices; leaf: leaves; knife: knives; man: men; child: children; mouse: mice; foot: feet; tooth: teeth",
    "de": "-: e n s en es er em ern ens; s: sse ssen sses; in: innen; um: en; er: e en em es; e: er es em; "
    "en: e t st et est te ten ete eten ter tes tem end ende enden; n: t te ten e st",
    "nl": "-: s en e n; en: t te ten de den d; f: ven; s: zen",
    "sv": "-: en et n t er ar or na erna arna orna s a; a: or orna er ar ade at; e: ar arna",
    "da": "-: en et n t er r e ne erne ene s; e: er ede et",
    "fr": "-: s x e es; al: aux ale ales; eux: euse euses; if: ive ives; el: elle elles; en: enne ennes; "
    "er: e es ent ons ez é ée és ées ait aient ant era eront; "
    "ir: it issent issez i ie is ies; re: ent ez u ue us",
    "es": "-: s es; z: ces; ón: ones; o: a as; ar: a an e en o ó ado ada ados adas ando aron; "
    "er: e en a an ió ido ida idos idas iendo; ir: e en a an ió ido ida idos idas iendo",
    "pt": "-: s es; ão: ões ães; m: ns; l: is; o: a as; ar: a am e em ou ado ada ados adas ando; "
    "er: e em eu ido ida idos idas endo; ir: e em iu ido ida idos idas indo",
    "it": "o: i a e; a: e; e: i; io: i; co: chi che; ca: che; go: ghi; are: a ano i ato ata ati ate ando; "
    "ere: e ono uto uta uti endo; ire: e isce ono ito ita iti ite endo",
    "ro": "-: ul ului i ii ilor e ele elor uri urile urilor a le lui; ă: a e ei ele elor i ii; "
    "e: ea i ii ile ilor",
    "pl": "-: a u owi em ie y i e ów om ami ach; a: y i ę ą ie e o om ami ach -; o: a u em ie om ami ach -; "
    "e: a u em om ami ach; ek: ku ka kiem ki ków; y: a e ego ej emu ym ych ymi ą; ć: - ł ła ło li j ją sz my",
    "cs": "-: u a e em y ů ům ech i ovi; a: y u ou e ě ám ách ami -; o: a u em ě ech y -; e: i í ím ích emi; "
    "ý: á é ého ému ém ým ých ou í; t: - l la lo li",
    "ru": "-: а у ом е ы и ов ам ами ах ей; а: ы и е у ой ам ами ах -; я: и е ю ей ям ями ях й; "
    "о: а у ом е ам ами ах -; е: я ю ем и й ям ями ях; ь: я ю ем е и ью ей ям ями ях; й: я ю ем е и ев; "
    "ый: ая ое ые ого ой ому ым ом ую ых ыми; ий: ая ое ие ого ой ому им ом ую их ими; "
    "ть: т ет ют ете йте те л ла ло ли; ить: ят ен ена ено ены",
    "uk": "-: а у ом і и ів ам ами ах ові; а: и і у ою ам ами ах -; я: і ю ею ям ями ях ї; "
    "о: а у ом і ам ами ах -; "
    "ий: а е і ого ої ому им ій у их ими; ти: є ють ть в ла ло ли йте",
}
_RULES["no"] = _RULES["nb"] = _RULES["da"]
# The stems of German's commonest strong verbs, in the same notation. Each may have a personal ending.
_STRONG = (
    "werd: wird wurd word; sprech: sprich sprach sproch; brech: brich brach broch; komm: kam; "
    "geh: ging gang; nehm: nimm nahm nomm; geb: gib gab; seh: sieh sah; steh: stand; "
    "find: fand fund; bind: band bund; schreib: schrieb; bleib: blieb; schließ: schloss; "
    "schieb: schob; zieh: zog; flieh: floh; lier: lor; "
    "les: lies las; lass: ließ; halt: hielt; fall: fiel; lad: lud; trag: trug; fahr: fuhr; schlag: schlug; "
    "treff: triff traf troff; werf: wirf warf worf; helf: hilf half holf; sterb: stirb starb storb; "
    "winn: wann wonn; ginn: gann gonn; bring: brach; denk: dach; kenn: kann; nenn: nann; send: sand; "
    "wend: wand; biet: bot; weis: wies; scheid: schied; steig: stieg; greif: griff; schneid: schnitt; "
    "ruf: rief"
)

LONGEST_ENDING = 10
# These only look inflected.
UNINFLECTED = "(?i)news|goods|means|does|its|this|thus|has|was|thing|being|string|seed|feed|need|evening"
LONG_ENOUGH = r".{3,}|\p{Lu}."  # A shorter dictionary form would be found by chance.
_IS_LONG_ENOUGH = regex.compile(LONG_ENOUGH).fullmatch
# An English noun and its verb are often spelled alike, so "booking" is a form of "book" only if that entry's
# translation is a verb too.
INFINITIVE = r"(?:.* )?\p{Ll}+(?:[elr]n|[aei]r|re|rse|ть|ти|ться|ć|[aei]t)(?: .*)?"

# German also inflects inside a word. These undo that, one after the other.
# A longer particle comes before one that it begins with, since the first that fits is taken.
_PARTICLES = "ab|an|auf|aus|bei|dar|ein|fest|fort|herunter|her|hinzu|hin|hoch|mit|nach|um|vor|weg|zurück|zu"
INNER_CHANGES: Changes = (
    ((rf"^(?i:({_PARTICLES})(?:ge|zu)|ge)(\pL{{4}})", r"\1\2"),),
    (("ä", "a"), ("ö", "o"), ("ü", "u")),
)
_REST = "[^aeiouäöü]+(?:e[lrn])?"
WITH_UMLAUT: Changes = (
    ((f"a(u?{_REST})$", r"ä\1"), (f"o({_REST})$", r"ö\1"), (f"([^äe])u({_REST})$", r"\1ü\2")),
)
# A verb's particle may stand at the end of its clause: "abbrechen", but "Brechen Sie den Vorgang ab."
PARTICLE = rf"^(?:{_PARTICLES})(\p{{Ll}}{{3,}}n)$", r"\1"
HAS_LONE_PARTICLE = rf"(?s).* (?:{_PARTICLES})(?:[.,;:!?].*| und .*| oder .*)?"


class Form(NamedTuple):
    """A dictionary form, or its ending."""

    text: str
    needs_verb: bool = False  # Whether it counts only in an entry whose translation is an `INFINITIVE`.


def is_german(language: str | None) -> bool:
    return primary(language or "") == "de"


@cache
def endings(language: str | None) -> dict[str, list[Form]]:
    """For each ending of an inflected word, those that its dictionary form may have."""
    code = primary(language or "")
    rules = [(own, Form(plain)) for plain, own in _parsed(_RULES.get(code, ""))]
    if code == "en":
        rules += [(own, Form(plain, needs_verb=True)) for plain, own in _parsed(_ENGLISH_VERBS)]
    if code == "de":
        personal = "", "e", "en", "t", "te", "ten"
        rules += [(own + end, Form(f"{plain}en")) for plain, own in _parsed(_STRONG) for end in personal]
    found: dict[str, list[Form]] = {}
    for ending, form in rules:
        found.setdefault(ending, []).append(form)
    return found


@cache
def inflected_endings(language: str | None) -> dict[str, list[Form]]:
    """The reverse of `endings`."""
    found: dict[str, list[Form]] = {}
    for ending, forms in endings(language).items():
        for form in forms:
            found.setdefault(form.text, []).append(Form(ending))
    return found


def dictionary_forms(word: str, language: str | None) -> list[Form]:
    """What `word` may be a form of, the nearest first. Most of these are no words at all."""
    if not endings(language) or regex.fullmatch(UNINFLECTED, word):
        return []
    return list(_rewritten(word, endings(language), INNER_CHANGES if is_german(language) else ()))


def forms_in_any_language(word: str) -> set[str]:
    """These include the word's `dictionary_forms`, whatever its language."""
    return {form.text for form in _rewritten(word, _all_endings(), INNER_CHANGES)}


@cache
def _all_endings() -> dict[str, list[Form]]:
    found: dict[str, set[Form]] = {}
    for language in _RULES:
        for ending, forms in endings(language).items():
            found.setdefault(ending, set()).update(forms)
    return {ending: list(forms) for ending, forms in found.items()}


def inflected_forms(term: str, language: str | None) -> list[str]:
    """The term, and all that the rules can make of its last word or of its first."""
    table, changes = inflected_endings(language), WITH_UMLAUT if is_german(language) else ()
    first, space, rest = term.partition(" ")
    found = [term, *(form.text for form in _rewritten(term, table, changes))]
    found += (form.text + space + rest for form in _rewritten(first, table, changes))
    return list(dict.fromkeys(found))


def _rewritten(word: str, table: dict[str, list[Form]], steps: Changes) -> Iterator[Form]:
    """The word as it is and after each of the `steps`, with the endings of the `table`."""
    versions = [word]
    for changes in steps:
        versions.append(versions[-1])
        for pattern, replacement in changes:
            versions[-1] = regex.sub(pattern, replacement, versions[-1])
    for version in dict.fromkeys(versions):
        forms = [Form(version)] if version != word else []
        for cut in range(len(version), max(len(version) - LONGEST_ENDING, 0) - 1, -1):
            forms += (Form(version[:cut] + text, verb) for text, verb in table.get(version[cut:].lower(), ()))
        yield from (form for form in forms if _IS_LONG_ENOUGH(form.text))


def _parsed(rules: str) -> Iterator[tuple[str, str]]:
    """Each pair of a dictionary form's ending and an inflected one."""
    for rule in filter(None, rules.split("; ")):
        plain, inflected = rule.split(": ")
        yield from ((plain.strip("-"), own.strip("-")) for own in inflected.split())
