"""The reference pages against the code: commands and flags, public names and signatures, settings."""

import dataclasses
import inspect
import re

import pytest
import typer

import keras_transformer
from keras_transformer import Client, TransformerConfig, Translator, errors, layers
from keras_transformer.cli.main import app
from keras_transformer.inference import results
from keras_transformer.training.recipe import RECIPE_NAMES
from tests.support import ROOT

pytestmark = pytest.mark.quick

COMMANDS = typer.main.get_command(app).commands
EXPORTED = {name: getattr(home, name) for home in (keras_transformer, layers) for name in home.__all__}
EXPORTED |= {
    name: value
    for name, value in vars(errors).items()
    if getattr(value, "__base__", None) in (ValueError, UserWarning)
}

WITHOUT_CONSTRUCTOR = {"ParallelCorpus", "Tokenizer", "TransformerConfig", "UserError", "Adapted"}

# Plainly named members of public classes that are only for use inside the package, as "Class.member".
INTERNAL = {
    "Bert.expect_prefix",
    "Bert.skipped_updates",
    "Dropout.seek",
    "ParallelCorpus.approved",
    "ParallelCorpus.as_translated",
    "ParallelCorpus.by_file",
    "ParallelCorpus.file_names",
    "ParallelCorpus.read",
    "ParallelCorpus.split_files",
    "Tokenizer.blank",
    "Tokenizer.characters",
    "Tokenizer.costs",
    "Tokenizer.encode_words",
    "Tokenizer.is_rarer",
    "Tokenizer.never_chosen",
    "Tokenizer.never_written",
    "Tokenizer.normalize",
    "Tokenizer.piece_ends",
    "Tokenizer.piece_names",
    "Tokenizer.pieces",
    "Tokenizer.spells_in_bytes",
    "Tokenizer.unknown_id",
    "Transformer.expect_prefix",
    "Transformer.output_embedding",
    "Transformer.output_table",
    "Transformer.skipped_updates",
    "TransformerConfig.as_record",
    "TransformerConfig.head_widths",
    "TransformerConfig.layer_options",
    "TransformerConfig.masks_pad",
    "TransformerConfig.most_pieces",
    "TransformerConfig.output_size",
    "TransformerConfig.position_limit",
    "TranslationMemory.exact",
    "TranslationMemory.examples",
    "TranslationMemory.indexes",
    "TranslationMemory.interruptible",
    "TranslationMemory.warn_if_lacking",
    "TranslationMemory.without_own",
    "Translator.bundle",
    "Translator.engine",
    "Translator.from_bundle",
    "Translator.from_engine",
}


def sections(page):
    _, *parts = re.split(r"^## (.*)\n", (ROOT / page).read_text(encoding="utf-8"), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def rows(text):
    return [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| ")]


def code(text):
    return re.findall(r"`([^`]+)`", text)


def first_column(text):
    return [span for row in rows(text) for span in code(row[0])]


def flags_in(text):
    return {span.split()[0] for span in first_column(text)}


def flags_of(command):
    names = (name for one in COMMANDS[command].params for name in (*one.opts, *one.secondary_opts))
    return {name for name in names if name.startswith("-")}


def own_classes(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("keras_transformer")]


def signature(function):
    """Without `self` and annotations. Keyword-only arguments are sorted, since their order means nothing."""
    found = inspect.signature(function.__init__ if inspect.isclass(function) else function).parameters
    kept = [one.replace(annotation=one.empty) for name, one in found.items() if name != "self"]
    kept.sort(key=lambda one: (one.kind, one.name if one.kind is one.KEYWORD_ONLY else ""))
    return str(inspect.Signature(kept))


def parsed(written):
    """The `signature` of arguments as the page writes them, in their brackets."""
    return written and signature(eval(f"lambda {written[1:-1]}: None"))


@pytest.fixture(scope="module")
def listed():
    """Each name of the API page, and its signature if the page gives one."""
    page = sections("docs/api.md")
    text = "".join(text for title, text in page.items() if title not in ("Results", "Compatibility"))
    # Long lists of arguments are written once, under a name. A later list may hold an earlier one's name.
    for name, arguments in reversed(re.findall(r"^- ([A-Z]+), .* stands for `(.*)`", text, re.MULTILINE)):
        text = text.replace(name, arguments)
    return dict(re.fullmatch(r"([\w.]+)(.*)", span).groups() for span in first_column(text))


def test_every_command_has_a_section():
    assert {name for title in sections("docs/commands.md") for name in code(title)} == set(COMMANDS)


@pytest.mark.parametrize("command", sorted(set(COMMANDS) - {"serve"}))
def test_a_commands_table_has_exactly_its_flags(command):
    page = sections("docs/commands.md")
    text = page[f"`{command}`"].replace("| TRAIN |", page["`train`"] + "| TRAIN |")
    assert flags_in(text.replace("| CORPUS |", page["Naming a corpus"] + "|")) == flags_of(command)


def test_the_serve_section_has_exactly_the_servers_flags():
    text = sections("docs/commands.md")["`serve`"]
    assert flags_in(text) <= flags_of("serve") <= set(code(text))


def test_the_api_page_lists_exactly_the_exported_names(listed):
    assert {name for name in listed if "." not in name} == set(EXPORTED)


def test_the_api_page_gives_the_real_signatures(listed):
    for name, written in listed.items():
        owner, _, member = name.partition(".")
        cls = EXPORTED[owner]
        if not member:
            assert parsed(written) == ("" if name in WITHOUT_CONSTRUCTOR else signature(cls)), name
        elif cls is Client and not written:
            ours, theirs = getattr(Client, member), getattr(Translator, member)
            assert signature(getattr(ours, "fget", ours)) == signature(getattr(theirs, "fget", theirs)), name
        elif callable(found := getattr(cls, member, None)):
            assert parsed(written) == signature(found), name
        else:
            assert not written, name
            source = "".join(map(inspect.getsource, own_classes(cls)))
            assert isinstance(found, property) or f"self.{member} = " in source, name


def test_every_method_and_property_is_listed_or_internal(listed):
    unlisted = set()
    for name, cls in EXPORTED.items():
        if inspect.isfunction(cls):
            continue
        ours = own_classes(cls)
        inherited = {member for base in cls.__mro__ if base not in ours for member in vars(base)}
        members = {member for base in ours for member in vars(base) if not member.startswith("_")}
        members -= inherited | set(getattr(cls, "__dataclass_fields__", ()))
        unlisted |= {f"{name}.{member}" for member in members} - set(listed)
    assert unlisted == INTERNAL


def test_the_api_page_gives_the_results_fields():
    real = {
        name: [field.name for field in dataclasses.fields(value)]
        for name, value in vars(results).items()
        if dataclasses.is_dataclass(value)
    }
    assert {
        code(name)[0]: code(fields) for name, fields, _ in rows(sections("docs/api.md")["Results"])[1:]
    } == real


def test_the_tables_of_settings_are_whole():
    fields = {field.name for field in dataclasses.fields(TransformerConfig)}
    assert set(first_column(sections("docs/layers.md")["TransformerConfig"])) == fields
    tables = sections("docs/training.md")["Settings"] + sections("docs/pretrained.md")["Fine-tuning"]
    assert set(first_column(tables)) - fields == set(RECIPE_NAMES)


def test_the_contributors_page_names_real_files():
    page = sections("CONTRIBUTING.md")
    text = page["A training step"] + page["A request"]
    names = first_column(page["Layout"]) + [span for span in code(text) if span.endswith((".py", "/"))]
    assert [name for name in names if not (ROOT / "keras_transformer" / name).exists()] == []
