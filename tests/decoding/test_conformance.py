"""One behaviour on every engine: in Python, as exports, and through a server and `Client`."""

import contextlib
import functools
import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, SignatureDefMap
from tensorflow_serving.apis.predict_pb2 import PredictRequest

from keras_transformer import Client, Translator
from keras_transformer.inference.options import SearchOptions
from keras_transformer.inference.requests import Request
from keras_transformer.inference.signatures import EXAMPLE_LINE, example_lines
from keras_transformer.server.app import Server
from tests.decoding.networks import INSTRUCTION_SETS, NETWORKS, load
from tests.decoding.support import LONG, SHORT, log_probs, run_signature
from tests.model.support import small_model
from tests.server.support import connect
from tests.support import command, lines

EXPORTS = {"tensorflow": "export", "onnx": "onnx"}


@pytest.fixture(scope="module")
def engines(trained, translator):
    return functools.cache(lambda name: translator if name == "tensorflow" else load(trained / "model", name))


@pytest.fixture(scope="module")
def servers(trained):
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda engine: stack.enter_context(Server("ende", trained / EXPORTS[engine], warm_up=False))
        )


@pytest.fixture(params=EXPORTS)
def served_engine(request):
    return request.param


@pytest.fixture
def server(servers, served_engine):
    return servers(served_engine)


# A server runs an ONNX export as `auto` does: on the kernels, if they are built.
WAYS = [
    *(f"{engine} {how}" for engine in EXPORTS for how in ("engine", "export", "client")),
    *(f"{name} engine" for name in INSTRUCTION_SETS),
]


@pytest.fixture(
    scope="module",
    params=[pytest.param(one, marks=[] if "tensorflow" in one else [pytest.mark.quick]) for one in WAYS],
)
def way(request, trained, engines, servers):
    """The trained model, in each of the ways in which it can be run."""
    engine, how = request.param.split()
    if how == "client":
        with Client(servers(engine).address, "ende") as client:
            yield client
    else:
        yield (
            engines(engine) if how == "engine" else Translator.load(trained / EXPORTS[engine], engine=engine)
        )


@pytest.fixture(params=["tensorflow", *NETWORKS])
def on_engine(request, tmp_path):
    """Puts a translator that a test has made on each engine."""

    def reloaded(translator):
        translator.save(tmp_path)
        return load(tmp_path, request.param)

    return (lambda translator: translator) if request.param == "tensorflow" else reloaded


def test_blank_in_blank_out_in_place(way):
    assert way.translate([]) == []
    assert way.translate([""]) == [""]
    one = way.translate([SHORT])[0]
    assert one.startswith("Sie hat")
    for options in {}, {"beam_size": 2}:
        assert way.translate([SHORT, " \u3000\n", SHORT], **options) == [one, "", one]


def test_a_row_does_not_depend_on_its_neighbours_or_their_options(way, trained):
    draw = random.Random(0)
    texts = [*lines(trained / "test.en")[:20], LONG, "", "dog"]
    columns = {
        "text": np.array([text.encode() for text in texts], object),
        "beam_size": np.array(draw.choices([-1, 1, 2, 7], k=len(texts)), "int32"),
        "max_length": np.array(draw.choices([-1, 3, 90], k=len(texts)), "int32"),
        "length_penalty": np.array(draw.choices([-1, 0, 2], k=len(texts)), "float32"),
        "no_repeat_ngram": np.array(draw.choices([-1, -1, 1, 3], k=len(texts)), "int32"),
        "split": np.array(draw.choices([True, False], k=len(texts))),
        "target_prefix": np.array(draw.choices([b"", b"", b"Wir", b"Am 3. M"], k=len(texts)), object),
        "glossary": np.array(
            draw.choices([b"", b"the\tKatze", b"on\tHaus\nhas\tzehn"], k=len(texts)), object
        ),
    }
    together = run_signature(way, "beam_search", columns)
    for row in range(len(texts)):
        alone = run_signature(
            way, "beam_search", {name: column[row : row + 1] for name, column in columns.items()}
        )
        for name in ("translations", "count", "truncated"):
            assert np.array_equal(alone[name][0], together[name][row])
        assert alone["scores"][0] == pytest.approx(together["scores"][row], abs=1e-4)
        count = alone["confidences"].shape[1]
        assert alone["confidences"][0] == pytest.approx(together["confidences"][row, :count], abs=1e-3)


def test_n_best_keeps_the_first_and_ranks_the_rest(way, trained):
    texts = lines(trained / "test.en")[:30]
    for one, four in zip(way.search(texts), way.search(texts, n_best=4), strict=True):
        assert (one.text, one.score) == (four.text, pytest.approx(four.score, abs=1e-5))
        scores = [hypothesis.score for hypothesis in four.alternatives]
        assert scores == sorted(scores, reverse=True)
        assert len({hypothesis.text for hypothesis in four.alternatives}) == len(scores) > 1


def test_scores_are_the_models_log_probabilities(way, translator):
    best = way.search([SHORT], length_penalty=0.6)[0]
    ids = translator.tokenizer.encode([best.text])[0]
    wanted = log_probs(translator, SHORT, ids)[np.arange(len(ids) + 1), [*ids, 3]].sum()
    assert best.score == pytest.approx(wanted / ((5 + len(ids) + 1) / 6) ** 0.6, abs=1e-4)
    scored = way.score([LONG, SHORT], ["", best.text])[1]
    assert (scored.log_probability, scored.length) == (pytest.approx(wanted, abs=1e-4), len(ids) + 1)


def test_an_enormous_line_is_cut_and_flagged_and_spares_its_neighbours(way):
    found = way.search([SHORT, "twelve books " * 400_000, SHORT], beam_size=1, split=False)
    assert [one.truncated for one in found] == [False, True, False]
    assert found[0].text == found[2].text == way.translate([SHORT], beam_size=1)[0]
    assert way.search([SHORT], max_length=2)[0].truncated


def test_a_paragraph_gives_its_sentences_translations_and_keeps_its_breaks(way, trained):
    texts = lines(trained / "test.en")[:5]
    alone = way.search(texts, n_best=2)
    layout = "\n{} {}\r\n\r\n  {}\t{}\n{}\n"
    joined = way.search([layout.format(*texts)], n_best=2)[0]
    for k, alternative in enumerate(joined.alternatives):
        assert alternative.text == layout.format(*(one.alternatives[k].text for one in alone))
        assert alternative.score == pytest.approx(
            sum(one.alternatives[k].score for one in alone) / 5, abs=1e-4
        )
    assert way.translate(["  ".join(texts)]) == [" ".join(one.text for one in alone)]
    assert len(way.translate([" ".join(texts)], split=False)[0]) < len(joined.text) / 2


def test_an_over_long_sentence_is_not_dropped(way):
    found = way.search(["she has counted two birds, " * 200], beam_size=1, align=True)[0]
    assert max(word.source_end for word in found.words) > 4800


def test_wrapped_lines_are_one_sentence_and_indentation_and_bullets_stay(way):
    text = f"  She has\n    counted two birds.\n\t- {SHORT}"
    [found] = way.search([text], align=True)
    assert found.text == "  Sie hat\n    zwei Vögel gezählt.\n\t- Sie hat zwei Vögel gezählt."
    pairs = [(found.text[w.start : w.end], text[w.source_start : w.source_end]) for w in found.words]
    assert (pairs.count(("zwei", "two")), pairs.count(("-", "-"))) == (2, 1)


def test_a_sentence_that_the_model_drops_is_translated_by_itself(way):
    texts = ["The village has ten inhabitants.", SHORT]
    [found] = way.search(["".join(texts)])
    assert (found.text, found.warnings) == (" ".join(way.translate(texts)), ())
    assert way.translate(["".join(texts)], split=False) != [found.text]


def test_a_sentence_in_another_language_is_left_and_a_third_language_is_reported(way):
    german, french = "Bitte überweisen Sie das Geld noch nicht.", "Je ne sais pas où il est allé hier soir."
    one, (target, third) = way.translate([SHORT])[0], way.search([f"{SHORT} {german}", f"{french}\n{SHORT}"])
    assert (target.text, target.warnings) == (f"{one} {german}", ())
    assert (third.text, third.warnings) == (f"{french}\n{one}", ("untranslated",))
    assert way.search([german], protect=False)[0].text != german


def test_n_best_above_the_models_beam_widens_it(way):
    assert len({one.text for one in way.search([SHORT], n_best=7)[0].alternatives}) == 7


def test_terms_appear_where_their_source_does_and_nowhere_else(way):
    texts = [SHORT, "The village has ten inhabitants.", f"The village has ten inhabitants. {SHORT}"]
    plain = way.translate(texts)
    found = way.search(texts, glossary={"birds": "Katzen", "counted": "counted"}, beam_size=1)
    assert "Katzen" in found[0].text
    assert "counted" in found[0].text
    assert [one.text for one in found[1:]] == [plain[1], f"{plain[1]} {found[0].text}"]
    assert way.translate([SHORT], glossary={"birds": "Vögel"}) == plain[:1]
    assert "q z " * 29 in way.search([SHORT], glossary={"birds": "q z " * 30})[0].text


def test_a_term_matches_and_comes_out_inflected_and_a_whole_message_is_its_translation(way):
    plain = way.translate([SHORT])
    assert way.translate([SHORT], glossary={"bird": "Vogel", "count": "zählen"}) == plain
    assert "Katze" in way.translate([SHORT], glossary={"bird": "Katze"})[0]
    terms = {"cancel": "abbrechen", "Save %s": "%s sichern", "_Open": "Ö_ffnen", "quit": "Ende der Sitzung"}
    found = way.search(
        ["Cancel", "cancel…", "CANCEL", "Save %s", "_Open", "Quit"], glossary=terms, align=True
    )
    assert [one.text for one in found[:5]] == [
        "Abbrechen",
        "abbrechen…",
        "ABBRECHEN",
        "%s sichern",
        "Ö_ffnen",
    ]
    assert [(word.source_start, word.source_end) for word in found[5].words] == [(0, 4)] * 3
    assert {one.warnings for one in found} == {()}


def test_examples_guide_the_search_and_a_poor_one_changes_nothing(way):
    def found(text, *examples, **options):
        request = Request(text, way.engine.directions.default, SearchOptions(**options), examples=examples)
        return way.engine.translate([request, request._replace(examples=())])

    text, poor = "The village has ten inhabitants.", ("Can you send two letters by May 4?", "Das Haus.")
    near = "The village has nine inhabitants.", "Das Dorf hat neun Einwohner!"
    for options in {}, {"beam_size": 2}:
        guided, alone = found(text, poor, near, **options)
        assert (guided.text, alone.text) == ("Das Dorf hat zehn Einwohner!", "Das Dorf hat zehn Einwohner.")
    same, alone = found(text, poor)
    assert (same.text, same.score) == (alone.text, pytest.approx(alone.score, abs=1e-5))
    guided, _ = found(f"{SHORT} {text}", (f"{near[0]} {poor[0]}", f"{near[1]} {poor[1]}"))
    assert guided.text == "Sie hat zwei Vögel gezählt. Das Dorf hat zehn Einwohner!"


def test_a_term_is_used_at_each_occurrence_and_one_past_a_limit_is_reported(way):
    text = "She has counted two birds and ten birds."
    for term in "Katzen", "wilde Katzen":
        [found] = way.search([text], glossary={"birds": term})
        assert (found.text.count(term), "term" in found.warnings) == (2, False)
    long_source = " ".join(["two"] * 13)
    with pytest.warns(UserWarning, match=r"texts\[1\], a glossary term is not used"):
        way.translate(["dog", long_source], glossary={long_source: "viele"})


def test_what_must_be_copied_comes_out_once_from_a_model_that_never_learnt_to_copy(way):
    spans = ["https://example.org/a_(b)?c=2&lang=en", "jo.b@example.org", "C:\\Users\\Jo", "~/my_files"]
    spans += ["{name}", "%(n)d", "Dvořák", "東京", "¥500", "5 µg/m³", "👨‍👩‍👧", "X1", "`make clean`"]
    texts = [f"She has counted two {one} and ten {other}." for one, other in itertools.pairwise(spans)]
    for results in way.search(texts), way.search(texts, n_best=3, no_repeat_ngram=3), way.sample(texts):
        for found, pair in zip(results, itertools.pairwise(spans), strict=True):
            assert all(one.text.count(span) == 1 for one in found.alternatives for span in pair)
            assert set(found.warnings) <= {"cut"}  # it does leave out the words around them
    assert {found.warnings for found in way.search(texts, split=False)} == {()}
    unprotected = way.search(texts[:1], protect=False)[0]
    assert (spans[0] in unprotected.text, "characters" in unprotected.warnings) == (False, True)


def test_lines_without_words_are_copied_and_aligned_to_themselves(way):
    texts = ["7", "4000-1234\xa05678", "---", "* * *", "12:30", "🙂", "№ 5", "https://example.org/house"]
    assert way.translate(texts) == texts
    text = f"{SHORT}\n12:30\n{SHORT}"
    [found] = way.search([text], align=True)
    pairs = [(found.text[w.start : w.end], text[w.source_start : w.source_end]) for w in found.words]
    assert pairs[len(pairs) // 2 - 1 :][:3] == [("12", "12"), (":", ":"), ("30", "30")]


def test_capitals_and_invisible_characters_change_no_word(way):
    plain = way.translate([SHORT])[0]
    twins = ["She has coun\xadted two birds.", "She\xa0has counted\u200b two \u200bbirds."]
    assert way.translate([SHORT.upper(), *twins]) == [plain.upper(), plain, plain]
    [found] = way.search(twins[:1], align=True)
    assert ("zwei", "two") in [
        (found.text[w.start : w.end], twins[0][w.source_start : w.source_end]) for w in found.words
    ]


def test_stand_ins_keep_to_the_prefix_the_glossary_and_the_users_offsets(way):
    text = "Dvořák has counted two birds at www.birds.org today."
    [found] = way.search([text], target_prefix="Dvořák hat ", glossary={"birds": "Katzen"}, align=True)
    assert found.text.startswith("Dvořák hat ")
    assert [found.text.count(one) for one in ("Dvořák", "Katzen", "www.birds.org")] == [1, 1, 1]
    assert "".join(found.text[w.start : w.end] for w in found.words) == found.text.replace(" ", "")
    renamed = way.translate([text], glossary={"Dvořák": "Dworschak"})[0]
    assert (renamed.count("Dworschak"), renamed.count("Dvořák")) == (1, 0)


def test_more_spans_than_stand_ins_or_than_there_is_room_for_are_still_copied(way):
    spans = [f"{{n{number}}}" for number in range(30)]
    crowded, short = " and ".join(spans), "She has counted two {a} and ten {b}."
    [found] = way.search([crowded], split=False, max_length=20)
    assert all(found.text.count(span) == 1 for span in spans)
    assert "cut" in found.warnings
    assert way.search([short], max_length=1)[0].text.endswith(" {a} {b}")


def test_a_text_of_any_length_is_translated_whole(way):
    one = way.search([SHORT], beam_size=1, align=True)[0]
    gaps = [" " * 400, "\n" + " " * 400]  # so that few sentences fill several requests
    text = "".join(SHORT + gaps[index % 7 == 0] for index in range(200)) + SHORT
    wanted = "".join(one.text + (gaps[1] if index % 7 == 0 else " ") for index in range(200)) + one.text
    for align in False, True:
        [found] = way.search([text], beam_size=1, align=align)
        assert (found.text, found.truncated, found.warnings) == (wanted, False, ())
    assert len(found.words) == 201 * len(one.words)
    last, own = found.words[-2], one.words[-2]
    assert found.text[last.start : last.end] == one.text[own.start : own.end]
    assert last.source_start == len(text) - len(SHORT) + own.source_start


def test_what_is_cut_or_doubtful_is_a_python_warning_that_names_the_row(way):
    with pytest.warns(UserWarning, match=r"texts\[1\], .* is cut short at a limit on length"):
        way.translate([SHORT, f"{SHORT} " * 100], split=False, beam_size=1, max_length=20)
    assert way.search(["She has counted 918273 birds."], max_length=3)[0].warnings == ("cut", "number")


def test_a_prefix_is_kept_and_completed_from_any_letter(way):
    whole = way.translate([SHORT])[0]
    prefixes = [whole[:count] for count in range(len(whole) + 1)] + ["Wir haben", "🦘 "]
    found = way.translate([SHORT] * len(prefixes), target_prefix=prefixes)
    assert all(text.startswith(prefix) for text, prefix in zip(found, prefixes, strict=True))
    assert {text for text, prefix in zip(found, prefixes[:-2], strict=False) if prefix.endswith(" ")} == {
        whole
    }
    assert way.search([SHORT], target_prefix=whole, max_length=2)[0].truncated


def test_words_have_confidences_and_point_into_the_users_own_string(way, translator):
    text = "  The village has twenty-one inhabitants.\n\nCafe\u0301 🦘.\nShe has counted two birds."
    found = way.search([text], align=True)[0]
    pairs = [(found.text[w.start : w.end], text[w.source_start : w.source_end]) for w in found.words]
    assert "".join(word for word, _ in pairs) == "".join(found.text.split())
    assert all(source and source == source.strip() for _, source in pairs)
    assert ("zwei", "two") in pairs[-6:]

    best = way.search([SHORT], align=True)[0]
    ids = translator.tokenizer.encode([best.text])[0]
    wanted = log_probs(translator, SHORT, ids)[np.arange(len(ids)), ids].sum()
    assert sum(math.log(word.confidence) for word in best.words) == pytest.approx(wanted, abs=1e-3)


def test_a_sample_depends_on_its_text_and_seed_alone(way, trained):
    texts = lines(trained / "test.en")[:30]

    def drawn(texts, **options):
        return [one.text for one in way.sample(texts, **options)]

    assert drawn(texts, seed=1) == drawn(texts[::-1], seed=1)[::-1] != drawn(texts, seed=2)
    assert drawn(texts, top_k=1) == drawn(texts, temperature=0) == way.translate(texts, beam_size=1)


def test_a_model_that_wants_to_say_nothing_or_break_the_line_still_gives_one_line_of_text(
    translator, on_engine
):
    tokenizer = translator.tokenizer
    model = small_model(
        vocab_size=tokenizer.vocab_size + 5, norm="pre", positions="learned", max_positions=12
    )
    live = Translator(model, tokenizer)
    # The output is now the same at every step, and the first column of the embedding is the logits.
    model.decoder.final_norm.set_weights([np.zeros(8), np.eye(8)[0]])
    space, newline, half_a_character = 4 + 0x20, 4 + 0x0A, 4 + 0xE2
    for favourites in [3], [space, 3], [newline], [half_a_character], [0, 1, 2, tokenizer.vocab_size + 2]:
        table = model.embedding.table.numpy()
        table[:, 0] = np.linspace(0, 1, len(table))
        table[favourites, 0] = 9
        model.embedding.table.assign(table)
        translator = on_engine(live)
        for options in {"beam_size": 1}, {"beam_size": 3, "max_length": 1}, {"max_length": 1000}:
            for found in translator.search(["dog", LONG], split=False, **options):
                assert found.text.strip() == found.text != ""
                assert found.text.splitlines() == [found.text]
                assert np.isfinite(found.score)
    assert translator.search(["dog"], beam_size=1)[0].truncated  # it never ended, and says so


def test_blocking_ngrams_equals_greedy_decoding_that_skips_them(translator, on_engine):
    looping = Translator(small_model(vocab_size=400), translator.tokenizer, beam_size=1)
    never = translator.tokenizer.never_written(400)
    for size in (1, 3):
        ids = []
        while len(ids) < 12:
            seen = {tuple(ids[start : start + size]) for start in range(len(ids))}
            ranked = np.argsort(-log_probs(looping, SHORT, ids)[-1])
            ids.append(next(int(t) for t in ranked if not never[t] and (*ids, t)[-size:] not in seen))
        wanted = translator.tokenizer.decode([ids])[0].strip()
        assert on_engine(looping).translate([SHORT], no_repeat_ngram=size, max_length=12) == [wanted]
    assert on_engine(looping).translate([SHORT], max_length=12) != [wanted]


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1.0, -1, -1.0), (0.5, 4, 1.0), (0.3, 0, 0.3)])
def test_samples_follow_the_models_distribution(translator, on_engine, temperature, top_k, top_p):
    tokenizer, count = translator.tokenizer, 3000
    one_piece = Translator(small_model(vocab_size=400, positions="learned", max_positions=2), tokenizer)
    word = next(piece for piece in tokenizer.pieces[260:] if piece.startswith(b" ")).decode().strip()
    odds = np.exp(log_probs(one_piece, word, [])[0] / temperature)
    odds[
        tokenizer.never_written(400)
        | [not piece.decode(errors="replace").strip() for piece in tokenizer.pieces]
    ] = 0
    order = np.argsort(-odds)[: top_k if top_k > 0 else None]
    if top_p > 0:
        order = order[np.cumsum(odds[order]) - odds[order] < top_p * odds[order].sum()]
    wanted = Counter()
    for piece in order:
        wanted[tokenizer.decode([[piece]])[0].strip()] += odds[piece] / odds[order].sum()

    options = {
        "text": word.encode(),
        "temperature": np.float32(temperature),
        "top_k": np.int32(top_k),
        "top_p": np.float32(top_p),
    }
    inputs = {
        **{name: np.full(count, value) for name, value in options.items()},
        "seed": np.arange(count, dtype="int32"),
    }
    found = Counter(
        text.decode() for text in run_signature(on_engine(one_piece), "sample", inputs)["translation"]
    )
    assert all(wanted[text] > 0 for text in found)
    for text, share in wanted.most_common(5):
        assert found[text] / count == pytest.approx(share, abs=4 * math.sqrt(share / count))


def test_grpc_gives_what_python_gives(server, served_engine, trained, engines):
    translator = (
        engines(served_engine) if served_engine == "tensorflow" else Translator.load(trained / "model")
    )
    texts = [*lines(trained / "test.en"), " "]
    with Client(server.address, "ende") as client:
        assert client.translate(texts) == translator.translate(texts)
        assert client.translate(texts, beam_size=2) == translator.translate(texts, beam_size=2)
        controls = {"glossary": {"birds": "Katzen"}, "align": True, "n_best": 2}
        theirs, ours = (
            one.search(["She has counted two birds."], **controls)[0] for one in (client, translator)
        )
        assert (theirs.text, theirs.words[-1].source_end) == (ours.text, ours.words[-1].source_end)
        theirs, ours = ([drawn.text for drawn in one.sample(texts, seed=3)] for one in (client, translator))
        assert theirs == ours
        assert client.score(texts[:1], ["Hund"])[0].length == translator.score(texts[:1], ["Hund"])[0].length
    piped = command("translate", "ende", "--server", server.address, stdin="\n".join(texts))
    assert piped.stdout.splitlines() == translator.translate(texts)


def predict(server, signature, **inputs):
    request = PredictRequest(model_spec={"name": "ende", "signature_name": signature})
    for name, value in inputs.items():
        request.inputs[name].CopyFrom(tf.make_tensor_proto(value))
    with connect(server.address) as stubs:
        return {name: tf.make_ndarray(tensor) for name, tensor in stubs.Predict(request).outputs.items()}


def test_wrong_ranks_no_rows_and_bad_bytes_do_not_fail(server, translator):
    text = "She has counted two birds."
    wanted = translator.translate([text])[0].encode()
    assert predict(server, "", text=text)["translation"].tolist() == [wanted]
    assert predict(server, "", text=[[text], [""]])["translation"].tolist() == [wanted, b""]
    assert predict(server, "", text=tf.zeros([0], "string"))["translation"].shape == (0,)
    assert predict(server, "", text=[b"\xff\xfe dog \xe2"])["translation"][0].decode()


def test_options_out_of_range_are_clamped(server, translator):
    text = "She has counted two birds."
    found = predict(
        server,
        "beam_search",
        text=[text] * 3,
        beam_size=[0, 2**31 - 1],  # and one too few
        max_length=[0, 2**31 - 1, -5],
        length_penalty=[float("inf"), 0.0, float("nan")],
        no_repeat_ngram=[2**31 - 1],
        split=True,
        target_prefix=tf.zeros([0], "string"),
        glossary=[b"\xff\t\n\t\tno tab", b"\tx"],
    )
    assert found["translations"].shape == found["scores"].shape == (3, 16)
    assert [best.decode() for best in found["translations"][:, 0]] == [
        *translator.translate([text], beam_size=1, max_length=1),
        *translator.translate([text], beam_size=16, length_penalty=0),
        *translator.translate([text]),
    ]
    assert abs(found["scores"]).max() <= 1e9


def test_a_term_that_is_too_long_to_be_forced_is_still_used(way, translator):
    term = "犬" * 11
    assert len(translator.tokenizer.encode([term])[0]) == 1 + 33  # the space, which is dropped, and the bytes
    assert term in way.search([SHORT], glossary={"birds": term})[0].text


def test_both_exports_declare_the_same_signatures(servers):
    def declared(server):
        request = GetModelMetadataRequest(model_spec={"name": "ende"}, metadata_field=["signature_def"])
        with connect(server.address) as stubs:
            found = SignatureDefMap.FromString(
                stubs.GetModelMetadata(request).metadata["signature_def"].value
            )
        return {
            (name, one.method_name, side, key): (info.dtype, [dim.size for dim in info.tensor_shape.dim])
            for name, one in found.signature_def.items()
            for side in ("inputs", "outputs")
            for key, info in getattr(one, side).items()
            if not name.startswith("__")
        }

    assert declared(servers("onnx")) == declared(servers("tensorflow"))


def test_the_engines_give_the_same_outputs_for_mixed_texts_and_options(engines, trained):
    draw, plain = random.Random(1), lines(trained / "test.en")
    odd = ["", " \n", "dog", LONG, "Café 🦘 犬。好！", "Dr. No\r\n\r\n 3. May", "a\x1eb\ufeff ▁"]
    odd += ["WE SOLD TEN BOOKS.", "12:30", "The www.the.org has X1 on {the}s…", "Dvo\xadřák has\x02 5 µg."]
    odd += [
        "> She has\n> counted TWO BIRDS.\n>> - Yes",
        "  - She has\n    counted two birds,",
        "She Has Counted Two Birds…",
        "She has COUNTED two birds.",
    ]
    odd += [f"{plain[0]}{plain[1]}", "we sold nine books, " * 30, "[name] has 5 feet, and a dog; it runs"]
    texts = [
        draw.choice([" ", "\n"]).join(draw.choices(plain + odd * 4, k=draw.randint(1, 3))) for _ in range(60)
    ]
    choices = {
        "beam_size": np.int32([-1, 1, 2, 7]),
        "max_length": np.int32([-1, -1, 3, 40]),
        "length_penalty": np.float32([-1, 0, 2]),
        "no_repeat_ngram": np.int32([-1, -1, 1, 3]),
        "split": np.array([True, True, False]),
        "target_prefix": np.array([b"", b"", b"", b"Wir ", b"Am 3. M"], object),
        "glossary": np.array(
            [
                b"",
                b"",
                b"the\tKatze",
                b"bird\tHaus\nvillage\tDorf",
                b"on\tHaus\nhas\tzehn Tage",
                b"\tprotect=off",
                "dvořák\tD\nX1\tY".encode(),
            ],
            object,
        ),
    }
    inputs = {
        name: values[draw.choices(range(len(values)), k=len(texts))] for name, values in choices.items()
    }
    inputs["text"] = np.array([text.encode() for text in texts], object)
    pairs = [*zip(plain, lines(trained / "test.de"), strict=True), *zip(odd * 4, odd[::-1] * 4, strict=True)]
    pairs += [
        ("She has not counted two birds.", "Sie hat… nicht."),
        ("The www.a.org has X1", "X1 hat www.a.org"),
    ] * 9
    for row in range(0, len(texts), 2):
        inputs["glossary"][row] += b"\n" + example_lines(draw.choices(pairs, k=12), EXAMPLE_LINE).encode()
    wanted = run_signature(engines("tensorflow"), "beam_search", inputs, n_best=3)
    for network in NETWORKS:
        found = run_signature(engines(network), "beam_search", inputs, n_best=3)
        assert found.keys() == wanted.keys()
        for name, values in wanted.items():
            assert found[name].dtype == values.dtype
            if values.dtype == "float32":
                np.testing.assert_allclose(found[name], values, atol=2e-3, err_msg=f"{name} on {network}")
            else:
                np.testing.assert_array_equal(found[name], values, err_msg=f"{name} on {network}")
