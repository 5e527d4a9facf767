"""The later T5s, BART and the multilingual families against `transformers`."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
import sentencepiece
import transformers
from numpy.testing import assert_allclose
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES as M2M_CODES
from transformers.models.mbart50.tokenization_mbart50 import FAIRSEQ_LANGUAGE_CODES as MBART_CODES
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB_CODES

from keras_transformer import Client, Translator
from keras_transformer.artifacts import read_manifest
from keras_transformer.errors import Adapted, UserError
from keras_transformer.languages.choosing import offering
from keras_transformer.languages.directions import Directions, LanguageRequest, TaskPrompt
from keras_transformer.models.stored import WeightsFile
from keras_transformer.pretrained.importing import import_to_folder
from keras_transformer.pretrained.languages import language_names
from keras_transformer.server.app import Server
from keras_transformer.server.libretranslate.language_index import LanguageIndex
from tests.pretrained import families, models
from tests.pretrained.families import Case, assert_agrees, downloaded, edit
from tests.support import command

pytestmark = pytest.mark.filterwarnings("ignore::keras_transformer.errors.Adapted")

PAIRS = [("two birds", "zwei Vögel"), models.PAIRS[0], models.PAIRS[1]]
FAIRSEQ = {
    "mbart": (families.mbart, MBART_CODES),
    "m2m": (families.m2m, M2M_CODES["m2m100"]),
    "nllb": (families.nllb, NLLB_CODES),
}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "theirs"


def imported(folder, prefix="", languages=None):
    return import_to_folder(str(folder), prefix, languages, folder.parent / "ours")


def plain_cases(reference, tags_and_prefixes, pairs=PAIRS):
    return [
        Case(
            tag + text,
            target,
            reference(prefix + text).input_ids,
            [],
            reference(text_target=target).input_ids,
        )
        for (tag, prefix), (text, target) in zip(tags_and_prefixes, pairs, strict=True)
    ]


@pytest.mark.parametrize(
    ("family", "own"),
    [
        ("mbart", ["en_XX", "de_DE", "zh_CN", "sl_SI"]),
        ("m2m", ["en", "de", "zh", "sl"]),
        ("nllb", ["eng_Latn", "deu_Latn", "zho_Hans", "slv_Latn"]),
    ],
)
def test_fairseqs_families_agree_in_mixed_directions(folder, family, own):
    theirs, reference = FAIRSEQ[family][0](folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert imported(folder).languages == ("en", "de")
    cases = []
    asked = [("", own[0], own[1]), (">>zh:sl<< ", own[2], own[3]), (f">>{own[2]}<< ", own[0], own[2])]
    for (tag, reference.src_lang, reference.tgt_lang), (text, target) in zip(asked, PAIRS, strict=True):
        both = reference(text, text_target=target)
        cases.append(Case(tag + text, target, both.input_ids, both.labels[:1], both.labels[1:]))
    assert_agrees(folder.parent / "ours", theirs, reference, cases)


@pytest.mark.parametrize("family", FAIRSEQ)
def test_every_code_of_a_family_asks_for_its_own_token(folder, family):
    make, codes = FAIRSEQ[family]
    make(folder)
    reference, directions = transformers.AutoTokenizer.from_pretrained(folder), imported(folder).directions
    token = reference.get_lang_id if family == "m2m" else reference.convert_tokens_to_ids
    assert len(directions.sources) == len(directions.targets) == len(codes)
    assert {"en", "de", "fr", "es", "ar", "zh", "ja", "fa", "sw"} <= set(directions.targets)
    for source, target in zip(codes, [*codes[1:], codes[0]], strict=True):
        found = directions.choose(LanguageRequest(source, target))
        assert (
            found
            == directions.find(LanguageRequest(source, target))
            == directions.find(LanguageRequest(*found.languages))
        )
        assert found.prompt == TaskPrompt("", token(source), token(target))


def test_a_name_keeps_only_what_tells_it_apart():
    codes = ["cmn_Hans", "cmn_Hant", "srp_Cyrl", "srp_Latn", "fra", "fr_CA", "bg_Latn", "pt_XX"]
    assert list(language_names(codes).values()) == [
        *("zh", "zh-hant", "sr", "sr-latn", "fr", "fr-ca", "bg-latn", "pt")
    ]


def test_mbart_with_its_real_tokenizer_has_the_same_ids(folder):
    families.mbart(folder, real_tokenizer=True)
    info, reference = imported(folder), transformers.AutoTokenizer.from_pretrained(folder)
    texts = ["Größe: 3½ m²", "我们明天去北京看朋友。", "Это было давно.", "مرحبا بالعالم", "오늘 날씨 🦘"]
    wanted = reference(texts).input_ids
    assert wanted[0][0] == 250004  # en_XX, as published
    assert [
        [*info.directions.default.prompt.source_ids(ids), 2] for ids in info.tokenizer.encode(texts)
    ] == wanted


def test_the_default_direction_is_the_users_or_else_the_checkpoints(folder):
    families.mbart(folder)
    with pytest.warns(Adapted, match="between any two of 52 languages, and en to de unless"):
        imported(folder)
    assert imported(folder, "a: ", ("fr_XX", "Japanese")).directions.default == (
        ("fr", "ja"),
        ("a: ", 108, 112),
    )
    with pytest.raises(UserError, match="does not translate from en to yo"):
        imported(folder, languages=("en", "yo"))
    edit(folder / "tokenizer_config.json", src_lang="ro_RO")
    edit(folder / "generation_config.json", forced_bos_token_id=104)
    assert imported(folder).languages == ("ro", "en")
    edit(folder / "config.json", _name_or_path="facebook/mbart-large-50-many-to-one-mmt")
    assert imported(folder).directions.targets == ("en",)


def test_nllbs_languages_follow_its_subwords_where_no_file_numbers_them(folder):
    families.nllb(folder)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    # As published, the 256,001 subwords are followed by eng_Latn at 256,047 and deu_Latn at 256,042.
    assert imported(folder).directions.default.prompt == TaskPrompt("", 101 + 46, 101 + 41)


def test_a_language_that_fine_tuning_added_to_nllb_is_offered(folder):
    families.nllb(folder)
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    reference.add_tokens(["myv_Cyrl"], special_tokens=True)
    reference.save_pretrained(folder)
    found = imported(folder).directions.choose(LanguageRequest("en", "myv"))
    assert found.prompt.target_mark == reference.convert_tokens_to_ids("myv_Cyrl")
    reference.add_tokens(["▁шумбрат"])
    reference.save_pretrained(folder)
    with pytest.raises(UserError, match="has added tokens, such as ▁шумбрат"):
        imported(folder)


@pytest.mark.parametrize(
    ("family", "file", "changes", "message"),
    [
        ("mbart", "tokenizer_config", {"tokenizer_class": "MBartTokenizer"}, "only with MBart50Tokenizer"),
        ("mbart", "config", {"tie_word_embeddings": False}, "tie_word_embeddings=False"),
        ("mbart", "config", {"max_position_embeddings": 9}, "embed_positions.weight .* has shape"),
        ("m2m", "config", {"vocab_size": 150}, "101 subwords and 100 languages each need an id"),
        ("m2m", "config", {"pad_token_id": 0}, "pad_token_id=0"),
        ("m2m", "tokenizer_config", {"language_codes": "wmt21"}, "language_codes='wmt21'"),
        ("nllb", "tokenizer_config", {"legacy_behaviour": True}, "language after the text"),
        ("nllb", "tokenizer_config", {"added_tokens_decoder": [3]}, "each added token needs"),
    ],
)
def test_variants_that_would_translate_wrongly_are_refused(folder, family, file, changes, message):
    FAIRSEQ[family][0](folder)
    edit(folder / f"{file}.json", **changes)
    with pytest.raises(UserError, match=message):
        imported(folder)
    assert not (folder.parent / "ours").exists()


@pytest.mark.filterwarnings("error::keras_transformer.errors.Adapted")
@pytest.mark.parametrize(("make", "name"), [(models.t5, "t5-small"), (families.later_t5, "flan-t5-large")])
def test_t5_has_a_default_direction_and_only_a_prefix_gives_it_another_task(tmp_path, make, name):
    make(folder := tmp_path / name)
    info = imported(folder)
    assert info.directions.default == (("en", "de"), TaskPrompt("translate English to German: "))
    assert info.directions.targets == ("de", "fr", "ro")
    assert "split" not in info.search
    assert "split" not in imported(folder, "translate English to French:").search
    info = imported(folder, "summarize:")
    assert (info.directions.default, info.search["split"]) == ((None, TaskPrompt("summarize: ")), False)


def test_mt5_agrees(folder):
    theirs, reference = families.later_t5(folder, "MT5"), transformers.AutoTokenizer.from_pretrained(folder)
    assert not imported(folder).directions.has_choice
    assert_agrees(folder.parent / "ours", theirs, reference, plain_cases(reference, [("", "")] * 3))


@pytest.mark.parametrize("written", ["by version 5", "by version 4", "tied"])
def test_t5_1_1_has_the_same_logits_however_its_output_layer_is_recorded(folder, written):
    if written == "tied":
        models.t5(folder, feed_forward_proj="gated-gelu", tie_word_embeddings=False)
    else:
        families.later_t5(folder)
    if written == "by version 4":
        edit(folder / "config.json", tie_word_embeddings=False, scale_decoder_outputs=None)
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(folder)
    ours = Translator.from_pretrained(folder).model
    assert ours.config.tie_embeddings == (written == "tied")
    assert_allclose(*models.logits_of_both(ours, theirs), atol=1e-3)


def test_madlad_agrees_and_offers_only_its_languages(folder):
    theirs, reference = families.madlad(folder), transformers.AutoTokenizer.from_pretrained(folder)
    info = imported(folder)
    assert info.directions.targets == ("de", "en", "fr", "fr-ca", "zh", "zh-hant")
    assert (info.config.bos_id, info.config.pad_id, info.config.eos_id) == (0, 1, 2)
    asked = [("", "<2de> "), (">>zh_Hant<< ", "<2zh_Hant> "), (">>en<< ", "<2en> ")]
    cases = plain_cases(reference, asked)
    # It was trained on SentencePiece's own ids.
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(folder / "spiece.model"))
    assert cases[0].source_ids == [*pieces.encode(f"<2de> {PAIRS[0][0]}"), 2]
    assert_agrees(folder.parent / "ours", theirs, reference, cases)


def test_multilingual_opus_mt_offers_its_targets(folder):
    theirs = models.marian(folder, language_tokens=[">>cmn_Hans<<", ">>cmn_Hant<<", ">>fra<<"])
    assert imported(folder).directions.pairs() == [("mul", "zh"), ("mul", "zh-hant"), ("mul", "fr")]
    assert imported(folder, languages=("nl", "fr")).languages == ("nl", "fr")
    edit(folder / "tokenizer_config.json", source_lang="eng")
    assert imported(folder).languages == ("en", "zh")
    reference = transformers.MarianTokenizer.from_pretrained(folder)
    asked = [("", ">>cmn_Hans<< "), (">>cmn_Hant<< ",) * 2, (">>fra<< ",) * 2]
    theirs.final_logits_bias[0, reference.pad_token_id] = -1e9  # as Marian itself masks it
    ours, cases = Translator.load(folder.parent / "ours", engine="onnx"), plain_cases(reference, asked)
    found = ours.score([case.text for case in cases], [case.target for case in cases])
    assert_allclose(
        [one.log_probability for one in found], [families.score(theirs, one) for one in cases], atol=2e-3
    )


@pytest.mark.parametrize(
    ("codes", "asked"),
    [
        (
            "cjy_Hans cjy_Hant cmn cmn_Hans cmn_Hant gan lzh lzh_Hans nan wuu yue yue_Hans yue_Hant",
            {"zh": "cmn_Hans", "zh-CN": "cmn_Hans", "cmn": "cmn_Hans", "zh-TW": "cmn_Hant", "gan": "gan"},
        ),
        ("pob por", {"pt-BR": "pob", "pt_br": "pob", "pob": "pob", "pt": "por", "pt-PT": "por"}),
    ],
)
def test_opus_mt_is_asked_with_the_token_that_fits_a_language_best(folder, codes, asked):
    models.marian(folder, language_tokens=[f">>{code}<<" for code in codes.split()])
    info = imported(folder)
    for name, code in asked.items():
        mark = info.directions.choose(LanguageRequest(None, name)).prompt.source_mark
        assert info.tokenizer.piece_names[mark] == f">>{code}<<"
    assert "pob" not in info.directions.targets


@pytest.mark.parametrize(
    ("own", "asked"),
    [
        ("pbt", "ps"),
        ("quy", "qu_PE"),
        ("fuv", "ff"),
        ("fil", "tl"),
        ("fil", "tgl"),
        ("tl", "fil"),
        ("nb", "no"),
        ("no", "nob"),
        ("pob", "pt-BR"),
    ],
)
def test_the_command_and_the_server_know_the_same_codes(own, asked):
    offered = offering([("en", "pt"), ("en", own)])
    assert offered.choose(LanguageRequest(None, asked)).target == own
    assert offered.read(f">>{asked}<< a")[0].target == own
    assert LanguageIndex({"model": offered}).choose("en", asked).target == own
    assert Directions(("en", own)).choose(LanguageRequest(None, asked)).target == own


def test_a_model_with_both_codes_of_a_language_keeps_them_apart():
    offered = offering([("en", "no"), ("en", "nb")])
    found = [offered.find(LanguageRequest(None, name)).target for name in ("no", "nor", "nb", "nob", "nb-NO")]
    assert found == ["no", "no", "nb", "nb", "nb"]


@pytest.mark.parametrize("separate", [False, True])
def test_opus_mts_stale_output_layer_is_ignored(folder, separate):
    models.marian(folder, separate)
    imported(folder)
    tensors = safetensors.numpy.load((path := folder / "model.safetensors").read_bytes())
    stale = np.ones((tensors["final_logits_bias"].size, models.SIZES["d_model"]), "float32")
    path.write_bytes(safetensors.numpy.save(tensors | {"lm_head.weight": stale}))
    import_to_folder(str(folder), "", None, folder.parent / "stale")
    assert read_manifest(folder.parent / "stale")["files"] == read_manifest(folder.parent / "ours")["files"]


def test_the_licence_is_the_cards_or_the_familys_and_a_non_commercial_one_is_a_warning(folder):
    families.nllb(folder)
    printed = command("import", folder, "--out", folder.parent / "printed").stderr
    assert "Licence: not stated; the original NLLB-200 models have cc-by-nc-4.0." in printed
    assert "non-commercial use only" in printed
    assert "Directions: between any two of 202 languages; by default en to de." in printed
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    with pytest.warns(Adapted, match="fine-tuned from them, are for non-commercial use only"):
        assert imported(folder).history["parent"]["licence"] == "mit"

    other = folder.parent / "m2m"
    families.m2m(other)
    (other / "README.md").write_bytes(b"\xef\xbb\xbf---\r\nlicense:\r\n- cc-by-nc-sa-4.0\r\n---\r\n# Title")
    with pytest.warns(Adapted, match=r"non-commercial use only: its licence is cc-by-nc-sa-4\.0"):
        Translator.from_pretrained(other, languages=("en", "de")).save(folder.parent / "saved")
    assert read_manifest(folder.parent / "saved")["history"]["parent"]["licence"] == "cc-by-nc-sa-4.0"
    (other / "README.md").write_text("---\nlicense: [\n---\n")
    with pytest.raises(UserError, match="already holds a model"):
        imported(other)
    shutil.rmtree(folder.parent / "ours")
    assert imported(other).history["parent"]["licence"].endswith("M2M-100 models have mit")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_streamed_weights_file_is_the_librarys(dtype):
    table = np.arange(6, dtype=dtype).reshape(2, 3)
    arrays = {"b.10": table.T, "b.2": table, "é": table[0, :1].reshape(()), "empty": table[:0]}
    wanted = safetensors.numpy.save({name: array.copy() for name, array in arrays.items()})
    assert b"".join(WeightsFile(arrays)) == wanted


REAL = [
    ("The house is wonderful.", "Das Haus ist wunderbar."),
    ("Two dogs are playing in the snow.", "Deux chiens jouent dans la neige."),
    ("Is it true that she's 30?", "Yes, it is."),
]


def test_the_real_flan_t5_small_agrees(tmp_path):
    downloaded(name := "google/flan-t5-small")
    assert import_to_folder(name, "", None, tmp_path).history["parent"]["licence"] == "apache-2.0"
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    reference = transformers.AutoTokenizer.from_pretrained(name)
    asked = [
        (">>de<< ", "translate English to German: "),
        (">>fr<< ", "translate English to French: "),
        ("", "translate English to German: "),
    ]
    assert_agrees(tmp_path, theirs, reference, plain_cases(reference, asked, REAL), length=20)


def test_the_real_bart_base_agrees(tmp_path):
    downloaded(name := "facebook/bart-base")
    import_to_folder(name, "", None, tmp_path)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    reference = transformers.AutoTokenizer.from_pretrained(name)
    cases = plain_cases(reference, [("", "")] * 3, REAL)
    cases = [case._replace(forced=case.target_ids[:1], target_ids=case.target_ids[1:]) for case in cases]
    assert_agrees(tmp_path, theirs, reference, cases, length=20)
    # A text's first word has no space before it, but a glossary term must have one.
    [found] = Translator.load(tmp_path, engine="onnx").search(["The cat sat."], glossary={"cat": "terrier"})
    assert " terrier" in found.text


def test_bart_as_transformers_saves_it_today_agrees(folder):
    downloaded(name := "facebook/bart-base")
    config = transformers.BartConfig(**models.SIZES, max_position_embeddings=40)
    theirs = models.saved(transformers.BartForConditionalGeneration(config), folder)
    reference = transformers.AutoTokenizer.from_pretrained(name)
    reference.save_pretrained(folder)
    ours = Translator.from_pretrained(folder)
    assert_allclose(*models.logits_of_both(ours.model, theirs), atol=1e-3)
    assert ours.bundle.directions.prompt == TaskPrompt(source_mark=0)
    assert ours.tokenizer.encode([REAL[2][0]]) == [reference(REAL[2][0]).input_ids[1:-1]]


def test_t5_small_writes_the_language_that_it_is_imported_with(tmp_path):
    downloaded(name := "google-t5/t5-small")
    command("import", name, "--languages", "en", "fr", "--out", tmp_path / "fr")
    lines = "The house is wonderful.\n>>de<< The house is wonderful.\n"
    done = command("translate", tmp_path / "fr", stdin=lines)
    assert done.stdout == "La maison est merveilleuse.\nDas Haus ist wunderbar.\n"
    assert "by default en to de" in command("import", name, "--out", tmp_path / "any").stderr
    done = command("translate", tmp_path / "any", stdin=lines)
    assert (done.stdout, done.stderr) == ("Das Haus ist wunderbar.\n" * 2, "")


def test_t5_small_translates_to_three_languages_from_one_export(tmp_path):
    downloaded(name := "google-t5/t5-small")
    version = Translator.from_pretrained(name).export(tmp_path)
    text = "The house is wonderful."
    texts = [f">>de<< {text}", f">>fr<< {text}", f">>ro<< {text}", text]
    with Server("m", version.parent) as server, Client(server.address, "m") as client:
        assert client.directions == [("en", "de"), ("en", "fr"), ("en", "ro")]
        assert client.translate(texts) == [
            "Das Haus ist wunderbar.",
            "La maison est merveilleuse.",
            "Casa este minunată.",
            "Das Haus ist wunderbar.",
        ]
