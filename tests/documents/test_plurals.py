"""Plural forms, as msgfmt, gettext, FormatJS, i18next and JavaScript's own CLDR data see them."""

import json
import re
from xml.etree import ElementTree

import polib
import pytest

from tests.corpus.support import xliff1_file, xliff2_file
from tests.documents.message_readers import compiled, node, opened, outcomes, through, unspelt

pytestmark = pytest.mark.quick

LANGUAGES = ["pl", "ru", "ar", "fr", "de", "ja", "cs", "cy"]
COUNTS = [0, 1, 2, 3, 5, 6, 11, 21, 22, 100, 101]
TEMPLATE = r"""#, fuzzy
msgid ""
msgstr ""
"Language: \n"
"Content-Type: text/plain; charset=CHARSET\n"
"Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;\n"
"""
# For each language and ICU message: its keys, the language's categories, and the category of each sample.
ICU_FORMS = """
    const {parse} = require("@formatjs/icu-messageformat-parser");
    return data.map(([language, text, samples]) => {
        const rules = new Intl.PluralRules(language);
        return [Object.keys(parse(text)[0].options), rules.resolvedOptions().pluralCategories,
                samples.map(sample => rules.select(Number(sample)))];
    });
"""


def plural(singular, other, flag="c-format"):
    return f'\n#, {flag}\nmsgid "{singular}"\nmsgid_plural "{other}"\nmsgstr[0] ""\nmsgstr[1] ""\n'


def samples(text):
    return [unspelt(word) for word in re.findall(r"·(\w+)", text)]


def forms(singular, other, language="ru", flag="c-format", **options):
    text = through("PO", TEMPLATE + plural(singular, other, flag), languages=("en", language), **options)
    return list(polib.pofile(text)[0].msgstr_plural.values())


@pytest.mark.parametrize("language", LANGUAGES)
def test_each_count_finds_the_form_that_was_translated_with_a_number_like_it(language, tmp_path):
    text = through("PO", TEMPLATE + plural("%d file", "%d files"), languages=("en", language))
    catalogue = compiled(text, tmp_path)
    assert catalogue.info()["language"] == language
    for count in COUNTS:
        form = catalogue.ngettext("%d file", "%d files", count)
        assert form.startswith("%d FILE")
        assert catalogue.plural(int(*samples(form))) == catalogue.plural(count)


def test_a_catalogue_without_a_header_gets_one(tmp_path):
    catalogue = compiled(through("PO", plural("a café", "cafés"), languages=("en", "pl")), tmp_path)
    assert [catalogue.ngettext("a café", "cafés", count) for count in (1, 5)] == ["A CAFÉ", "CAFÉS"]


@pytest.mark.parametrize(
    ("singular", "other", "language", "expected"),
    [
        ("One file", "%d files", "ru", ["%d FILES·ZI", "%d FILES·Z", "%d FILES·S"]),
        ("One file", "%d files", "pl", ["ONE FILE", "%d FILES·Z", "%d FILES·S"]),
        ("One file", "%d files", "ja", ["%d FILES·Z"]),
        ("One tab", "$1 tabs", "ru", ["$1 TABS·ZI", "$1 TABS·Z", "$1 TABS·S"]),
        ("This file", "These files", "ru", ["THIS FILE", "THESE FILES", "THESE FILES"]),
        ("%d of %d file", "%d of %d files", "de", ["%d OF %d FILE·I", "%d OF %d FILES·Z"]),
        ("%s has %s vote", "%s has %s votes", "de", ["%s HAS %s VOTE·I", "%s HAS %s VOTES·Z"]),
        ("%d file, 2", "%d files, 2", "de", ["%d FILE·I, 2", "%d FILES·E, 2"]),
    ],
)
def test_the_text_and_the_number_of_each_form(singular, other, language, expected):
    assert forms(singular, other, language) == expected


def test_another_number_is_tried_if_the_model_loses_one():
    assert forms(
        "%d file",
        "%d files",
        "pl",
        model=lambda text: re.sub("2 files", "two", text).replace("3 files", "3 pliki"),
    ) == [
        "%d file",
        "%d pliki",
        "%d files",
    ]


def test_a_form_that_keeps_no_number_is_filled_with_a_warning():
    document = opened("PO", TEMPLATE + plural("%d file", "%d files"))[1]
    results = outcomes(document, lambda text: re.sub(r"\b\d+", "some", text.upper()))
    assert [(one.content, one.results[0].warnings) for one in results] == [
        (("%d FILE",), ()),
        (("%d FILES",), ("number",)),
    ]


@pytest.mark.parametrize(("old", "new"), [("1.5", "1,5"), ("1000000", "1 000 000")])
def test_a_sample_may_come_back_as_the_language_writes_numbers(old, new):
    text = json.dumps(["{n, plural, other {# files}}"])
    language = "fr" if "0" in old else "pl"
    assert "{# RARE}" in through(
        "JSON", text, lambda one: one.replace(f"{old} files", f"{new} RARE"), ("en", language)
    )


def angular(language):
    source = '{VAR_PLURAL, plural, one {<x id="INTERPOLATION"/> file} other {<x id="INTERPOLATION"/> files}}'
    text = xliff1_file(f'<trans-unit id="1"><source>{source}</source></trans-unit>', ("en", language))
    target = re.search("<target[^>]*>(.*)</target>", through("XLIFF", text, languages=("en", language)))[1]
    return target.replace('<x id="INTERPOLATION"/>', "#")


def test_an_icu_plural_has_the_categories_of_its_language_in_every_format():
    message, cases = "You have {n, plural, one {# file} other {# files}}.", []
    for language in LANGUAGES:
        pair = ("en", language)
        [in_json] = json.loads(through("JSON", json.dumps([message]), languages=pair))
        in_po = polib.pofile(through("PO", f'msgid "{message}"\nmsgstr ""\n', languages=pair))[0].msgstr
        cases += [(language, text, samples(text)) for text in (in_json, in_po, angular(language))]
    for (_, text, _), (keys, categories, sampled) in zip(cases, node(ICU_FORMS, cases), strict=True):
        assert sorted(keys) == sorted(categories)
        assert sampled == keys
        assert text.count("#") == len(keys)


@pytest.mark.parametrize(
    ("message", "language", "expected"),
    [
        ("=1 {A file} other {{n} files}", "de", "=1 {A FILE} other {{n} FILES·Z}"),
        (
            "=1 {A file} other {{n} files}",
            "ru",
            "=1 {A FILE} one {{n} FILES·ZI} few {{n} FILES·Z} many {{n} FILES·S} other {{n} FILES·IXS}",
        ),
        (
            "offset:1 =1 {You} one {# other} other {# others}",
            "de",
            "offset:1 =1 {YOU} one {# OTHER·I} other {# OTHERS·Z}",
        ),
    ],
)
def test_exact_branches_stay_and_spare_their_numbers(message, language, expected):
    text = json.dumps([f"{{n, plural, {message}}}"])
    assert json.loads(through("JSON", text, languages=("en", language))) == [f"{{n, plural, {expected}}}"]


def test_two_plurals_in_a_sentence_each_have_their_number():
    text = json.dumps(["{a, plural, one {# cat} other {# cats}} and {b, plural, one {# dog} other {# dogs}}"])
    assert "other {{a, number} CATS·Z AND # DOGS·E}" in through("JSON", text)


def test_plurals_that_multiply_without_bound_are_reported():
    text = json.dumps(["{n, plural, other {# " * 15 + "x" + "}}" * 15])
    [(_, reason)] = opened("JSON", text, ("en", "ar"))[1].skipped
    assert "more than 2,000 branches" in reason


def test_copies_of_a_code_have_ids_of_their_own_in_xliff_2():
    source = '{N, plural, other {<ph id="0" equiv="INTERPOLATION"/> <pc id="1">files</pc>}}'
    text = xliff2_file(f'<unit id="1"><segment><source>{source}</source></segment></unit>', ("en", "pl"))
    target = ElementTree.fromstring(through("XLIFF", text, languages=("en", "pl"))).find(".//{*}target")
    assert len({code.get("id") for code in target}) == len(target) == 8
    assert [code.get("copyOf") for code in target] == [None, None, *"01" * 3]


def test_i18next_finds_a_form_for_every_count():
    source = {"a": {"file_zero": "No files", "file_one": "One file", "file_other": "{{count}} files"}}
    cases = [
        (language, json.loads(through("JSON", json.dumps(source), languages=("en", language))))
        for language in LANGUAGES
    ]
    script = f"""
        return Promise.all(data.map(async ([lng, translation]) => {{
            const resources = {{[lng]: {{translation}}}};
            const t = await require("i18next").createInstance().init({{lng, resources}});
            return {[*COUNTS, 1.5, 1000000]}.map(count => [count, t("a.file", {{count}})]);
        }}));
    """
    for (language, _), shown in zip(cases, node(script, cases), strict=True):
        for count, text in shown:
            if count == 0:
                assert text == "NO FILES"
            elif text == "ONE FILE":
                assert count == 1 or (language, count) == ("fr", 1.5)
            else:
                assert text.startswith(f"{count} FILES·"), (language, count)


def test_new_keys_are_laid_out_like_their_neighbours_and_name_their_segments():
    text = '{"list": [0, {\n\t"a_one": "{{count}} cat",\n\t"a_other": "{{count}} cats"\n}]}'
    file, document = opened("JSON", text, ("en", "pl"))
    assert [segment.key for segment in document.segments] == [
        ("list", 1, f"a_{form}") for form in ("one", "few", "many", "other")
    ]
    added = '\t"a_few": "{{count}} cats",\n\t"a_many": "{{count}} cats",\n\t"a_other'
    assert file.render(document, [None] * 4).decode() == text.replace('\t"a_other', added)


def test_a_choice_that_is_called_other_is_no_plural():
    text = '{"gender": {"male": "Male", "other": "Other"}, "reason_other": "Other"}'
    assert json.loads(through("JSON", text, languages=("en", "pl"))) == {
        "gender": {"male": "MALE", "other": "OTHER"},
        "reason_other": "OTHER",
    }


@pytest.mark.parametrize("text", ['["one car | {n} cars"]', '{"car_plural": "{{count}} cars"}'])
def test_forms_whose_order_the_program_sets_are_reported(text):
    assert "pl has 3 plural forms" in opened("JSON", text, ("en", "pl"))[1].skipped[0][1]
    assert not opened("JSON", text)[1].skipped
