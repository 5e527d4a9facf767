"""`TranslationMemory`: its matches, which of several entries counts, and its directions."""

import multiprocessing
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from rapidfuzz.distance import Levenshtein

from keras_transformer import ParallelCorpus, TranslationMemory
from keras_transformer.data.generated import generated_pairs
from keras_transformer.errors import UserError
from tests.memory.support import EN_DE, catalogue, memory_of, message, write

pytestmark = pytest.mark.quick


def test_the_best_match_is_that_of_a_search_through_all():
    def words(text):
        return re.findall(r"\w+|\S", re.sub(r"\d+", "0", text.lower()))

    pairs = generated_pairs(2050)
    memory, sources = memory_of(*pairs[50:]), [words(source) for source, _ in pairs[50:]]
    agreeing = 0
    for text, _ in pairs[:50]:
        best = max(Levenshtein.normalized_similarity(words(text), source) for source in sources)
        found = memory.lookup(text, count=3)
        assert [one.similarity for one in found] == sorted((one.similarity for one in found), reverse=True)
        assert len({one.source for one in found}) == 3
        agreeing += found[0].similarity == pytest.approx(best, abs=0.011)
    assert agreeing >= 48


def test_only_an_exact_match_has_a_similarity_of_one():
    memory = memory_of(("Delete 3 files", "3 Dateien löschen"), ("新しいファイルを開く", "Neue Datei öffnen"))
    [exact] = memory.lookup("Delete 5 files", count=5)
    assert (exact.source, exact.target, exact.similarity) == ("Delete 3 files", "5 Dateien löschen", 1)
    assert memory.lookup("delete 3 files")[0].similarity == 0.99
    assert memory.lookup("古いファイルを開く")[0].similarity == pytest.approx(0.8)
    assert memory.lookup("Something else") == memory.lookup("") == TranslationMemory().lookup("Delete") == []


def test_the_newest_entry_wins_also_as_an_example():
    memory = memory_of(("Save the file", "Alt"), ("Save the file", "Neuer"), ("Other", "Andere"))
    for newest in ("Neuer", "Am neuesten", "Alt"):
        if newest != "Neuer":
            memory.add("Save the file", newest)
        assert [one.target for one in memory.lookup("Save the file", count=3)] == [newest]
        assert [one.target for one in memory.examples("Save the page", EN_DE)] == [newest]


def test_examples_cover_the_words_that_the_best_match_lacks():
    alike = [
        (f"Open the {noun} in a new window", noun) for noun in ("file", "page", "link", "map", "note", "log")
    ]
    memory = memory_of(*alike, ("Print the spreadsheet in colour", "Tabelle farbig drucken"))
    found = memory.examples("Open the spreadsheet in a new window", EN_DE)
    assert [one.source for one in found[:2]] == [alike[-1][0], "Print the spreadsheet in colour"]


def test_a_corrected_entry_does_not_return_where_its_correction_does_not_fit():
    memory = memory_of(("Wait 2 days", "2 Tage lauern"), ("Wait 2 days", "Zwei Tage warten"))
    assert memory.exact("Wait 3 days", EN_DE) is None


def test_context_comes_before_recency(tmp_path):
    body = message("Open", "Offen", 'msgctxt "state"') + message("Open", "Öffnen", 'msgctxt "verb"')
    body += message("Close", "Nah", "#, fuzzy")
    memory = TranslationMemory(ParallelCorpus.from_file(write(tmp_path / "de.po", catalogue(body))))
    found = [memory.exact("Open", EN_DE, context) for context in ("state", "verb", "other", None)]
    assert found == ["Offen", "Öffnen", "Öffnen", "Öffnen"]
    assert memory.exact("Close", EN_DE) is None
    memory.add("Open", "Auf")
    assert [memory.exact("Open", EN_DE, context) for context in ("state", "other")] == ["Offen", "Auf"]


def test_a_sentence_of_an_entry_is_an_example_and_never_approved():
    source = "The printer has no paper. Open the tray and put some in."
    memory = memory_of(
        (source, "Der Drucker hat kein Papier. Öffnen Sie das Fach und legen Sie welches ein.")
    )
    assert memory.exact("The printer has no paper.", EN_DE) is None
    assert memory.examples("The printer has no ink.", EN_DE)[0].target == "Der Drucker hat kein Papier."
    assert [one.source for one in memory.lookup("The printer has no paper.", count=3)] == [source]


def test_each_direction_has_its_own_entries():
    targets = {"de_DE": "Speichern", "pt-BR": "Salvar", "pt-PT": "Guardar", "zh-TW": "儲存"}
    memory = TranslationMemory(
        [ParallelCorpus.from_pairs([("Save", text)], languages=("en", tag)) for tag, text in targets.items()]
    )
    asked = ["de", "pt-br", "pt-pt", "zh-hant", "zh", "fr"]
    assert [memory.exact("Save", ("en", tag)) for tag in asked] == [*targets.values(), None, None]
    memory.add("Save", "Gravar", target_language="pt-PT")
    memory.add("Save", "Enregistrer", source_language="en", target_language="fr")
    found = [memory.lookup("Save", target_language=tag)[0].target for tag in (None, "pt-BR", "pt-PT", "fr")]
    assert found == ["Speichern", "Salvar", "Gravar", "Enregistrer"]
    with pytest.raises(UserError, match=r"no such direction\. It has: en to de-de"):
        memory.lookup("Save", target_language="it")


def test_entries_without_languages_are_for_one_direction():
    memory = memory_of(("Save", "Speichern"), languages=None)
    memory.add("Open", "Öffnen")
    assert [memory.exact(text, EN_DE) for text in ("Save", "Open")] == ["Speichern", "Öffnen"]
    assert [memory.exact(text, ("en", "fr")) for text in ("Save", "Open")] == [None, None]


def test_entries_without_languages_are_not_used_for_another_than_theirs():
    pairs = generated_pairs(30)
    memory = memory_of(*pairs, languages=None)
    assert memory.exact(pairs[0][0], ("en", "fr")) is None
    assert memory.exact(pairs[0][0], EN_DE) == pairs[0][1]


def test_a_test_pair_does_not_find_itself_but_finds_others():
    pairs = [("Save the file", "Datei speichern"), ("Save the page", "Seite speichern")]
    memory = memory_of(("Save the page", "Seite sichern"), *pairs, pairs[0])
    view = memory.without_own(pairs)
    assert [one.target for one in view.lookup("Save the file", count=5)] == ["Seite speichern"]
    assert view.exact("Save the page", EN_DE) == "Seite sichern"
    assert memory.exact("Save the page", EN_DE) == "Seite speichern"


def _corrected(memory, results):
    memory.add("Open", "Auf")
    results.put([memory.exact(text, EN_DE) for text in ("Save", "Open")])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_it_works_in_threads_after_a_fork_and_from_a_pickle():
    memory = memory_of(("Save", "Alt"), ("Save", "Speichern"))

    def correct(word):
        memory.add(f"Word {word}", word.upper())
        return memory.exact(f"Word {word}", EN_DE)

    with ThreadPoolExecutor(4) as pool:
        assert "".join(pool.map(correct, "abcdefgh")) == "ABCDEFGH"
    copied = pickle.loads(pickle.dumps(memory))
    assert [copied.exact(text, EN_DE) for text in ("Save", "Word c")] == ["Speichern", "C"]
    forking = multiprocessing.get_context("fork")
    child = forking.Process(target=_corrected, args=(memory, results := forking.Queue()), daemon=True)
    child.start()
    assert results.get(timeout=60) == ["Speichern", "Auf"]
    child.join()


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda: TranslationMemory("memory.tmx"), "ParallelCorpus"),
        (lambda: memory_of().lookup(["Save"]), "one string"),
        (lambda: memory_of().lookup("Save", count=0), "count is 0"),
        (lambda: memory_of().add("Save", " "), "both sides"),
        (lambda: memory_of().add("Save", "Sichern", target_language=""), "target_language is ''"),
    ],
)
def test_mistakes_are_explained(call, problem):
    with pytest.raises(UserError, match=problem):
        call()
