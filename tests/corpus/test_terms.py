"""Term lists as tools write them: TBX, and tables in several languages."""

import json

import openpyxl
import pytest

from keras_transformer import ParallelCorpus
from keras_transformer.data.glossaries import GlossaryFile, TermList
from keras_transformer.errors import UserError
from keras_transformer.languages.directions import Directions, LanguageRequest, TaskPrompt, groups_of

pytestmark = pytest.mark.quick

ROWS = [("helmet", "Schutzhelm", "en", "de"), ("spade", "bêche", "en", "fr"), ("rake", "Harke", "EN", "DE")]
ROWS += [("spade", "Spaten", "en", "de"), ("Schaufel", "spade", "de", "en")]
HEADER = ("source", "target", "source_lang", "target_lang")
GERMAN = {"helmet": "Schutzhelm", "rake": "Harke", "spade": "Spaten"}
TBX_2 = """<?xml version="1.0"?><!DOCTYPE martif SYSTEM "TBXcoreStructV02.dtd">
<martif type="TBX" xml:lang="en"><martifHeader/><text><body>
<termEntry><langSet xml:lang="en-US"><tig><term>helmet</term></tig><tig><term>hard hat</term></tig></langSet>
  <langSet xml:lang="de-DE">
    <tig><term>Haube</term><termNote type="administrativeStatus">deprecatedTerm-admn-sts</termNote></tig>
    <tig><term>Helm</term></tig>
    <ntig><termGrp><term>Schutzhelm</term><termNote type="normativeAuthorization">preferredTerm</termNote>
    </termGrp></ntig></langSet>
  <langSet xml:lang="fr"><tig><term>casque</term></tig></langSet></termEntry>
<termEntry><langSet xml:lang="en-US"><tig><term>hose</term></tig></langSet><langSet xml:lang="de-DE"><tig>
  <term>Hose</term><termNote type="administrativeStatus">supersededTerm-admn-sts</termNote></tig></langSet>
</termEntry>
<termEntry><langSet xml:lang="en-US"><tig><term>bank</term></tig></langSet>
  <langSet xml:lang="de-DE"><tig><term>Ufer</term></tig></langSet></termEntry>
<termEntry><langSet xml:lang="en-US"><tig><term>bank</term></tig></langSet>
  <langSet xml:lang="de-DE"><tig><term>Bank</term></tig></langSet></termEntry>
</body></text></martif>"""
TBX_3 = """<tbx type="TBX-Basic" style="dca" xml:lang="en" xmlns="urn:iso:std:iso:30042:ed-2"><text><body>
<conceptEntry id="1"><langSec xml:lang="de"><termSec><term>Harke</term></termSec></langSec>
<langSec xml:lang="en"><termSec><term>rake</term></termSec></langSec></conceptEntry></body></text></tbx>"""
SEVERAL = Directions(("en", "de"), groups=groups_of({("en", to): TaskPrompt() for to in ("de", "fr", "ro")}))


def terms(path, target):
    """As the command reads them, for a model of one direction and of several, and as the server does."""
    found = [
        GlossaryFile(path).terms(directions.choose(LanguageRequest("en", target)), directions)
        for directions in (Directions(("en", target)), SEVERAL)
    ]
    found.append(TermList(path, ("en", "de")).terms(("en", target)))
    assert found[0].terms == found[1].terms == found[2].terms
    return dict(found[0].terms)


def saved(path, rows):
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(json.dumps(dict(zip(HEADER, row, strict=True))) for row in rows))
    else:
        path.write_text("\n".join(map(",".join, rows)), encoding="utf-8")
    return path


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("a.csv", ROWS),
        ("a.csv", [HEADER, *ROWS]),
        ("a.xlsx", ROWS),
        ("a.xlsx", [HEADER, *ROWS]),
        ("a.jsonl", ROWS),
    ],
)
def test_each_direction_gets_only_its_own_rows(tmp_path, name, rows):
    path = saved(tmp_path / name, rows)
    assert (terms(path, "de"), terms(path, "fr")) == (GERMAN, {"spade": "bêche"})
    with pytest.raises(UserError, match="no pairs from en to ro"):
        terms(path, "ro")
    assert not TermList(path, ("en", "de")).terms(("en", "ro"))
    assert [len(corpus) for corpus in ParallelCorpus.all_from_file(path)] == [3, 1]


def test_rows_of_one_direction_are_turned_for_its_reverse_and_refused_for_another(tmp_path):
    path = saved(tmp_path / "a.csv", [("Harke", "rake", "de", "en"), ("Spaten", "spade", "de", "en")])
    assert terms(path, "de") == {"rake": "Harke", "spade": "Spaten"}
    with pytest.raises(UserError, match="no pairs from en to fr"):
        terms(path, "fr")


def test_one_row_or_an_unknown_code_does_not_hide_the_languages(tmp_path):
    assert terms(saved(tmp_path / "one.csv", ROWS[:1]), "de") == {"helmet": "Schutzhelm"}
    assert terms(saved(tmp_path / "rare.csv", [*ROWS, ("rake", "kope", "en", "haw")]), "de") == GERMAN


def test_a_column_for_each_language(tmp_path):
    path = saved(
        tmp_path / "a.csv", [("fr", "en", "de"), ("bêche", "spade", "Spaten"), ("", "rake", "Harke")]
    )
    assert (terms(path, "de"), terms(path, "fr")) == (
        {"spade": "Spaten", "rake": "Harke"},
        {"spade": "bêche"},
    )


def test_tbx_gives_each_synonym_the_preferred_term_and_leaves_homonyms_out(tmp_path, capsys):
    (path := tmp_path / "terms.tbx").write_text(TBX_2)
    assert terms(path, "de") == {"helmet": "Schutzhelm", "hard hat": "Schutzhelm"}
    assert "several translations. For example, 'bank'" in capsys.readouterr().err
    assert terms(path, "fr") == {"helmet": "casque", "hard hat": "casque"}


def test_tbx_3_is_known_by_its_content(tmp_path):
    (path := tmp_path / "export.xml").write_text(TBX_3)
    assert terms(path, "de") == {"rake": "Harke"}
    assert list(ParallelCorpus.from_file(path)) == [("rake", "Harke")]
