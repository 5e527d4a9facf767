"""The commands `export` and `import`."""

import math
from functools import partial
from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Literal

import typer

from keras_transformer.artifacts import TRAINING, Kind, kind_of
from keras_transformer.cli.options import flag, with_corpus_flags
from keras_transformer.cli.startup import import_frameworks
from keras_transformer.data.selection import CorpusSelection, TestSet
from keras_transformer.errors import UserError, listing
from keras_transformer.languages.directions import Direction, LanguageRequest
from keras_transformer.languages.tags import describe_direction
from keras_transformer.models.stored import ModelInfo, read_folder, weight_shapes
from keras_transformer.progress import logger
from keras_transformer.runtime import hide_gpus, require_decoding
from keras_transformer.text.tokenizer import sample_texts

_SAMPLED_PAIRS = 300  # So many of a run's validation pairs show whether an approximation has gone wrong.


@partial(with_corpus_flags, dataset=None, columns=None)
def export(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model folder.")],
    base_path: Annotated[Path, typer.Argument(metavar="BASE_PATH", help="The folder of numbered versions.")],
    selection: CorpusSelection,
    kind: Literal["savedmodel", "onnx", "ctranslate2"] = flag("--format", default="savedmodel"),
    quantization: Literal["float32", "int8"] = flag(
        "--quantization", "int8 is for onnx and ctranslate2.", "float32"
    ),
    change_directions: bool = flag(
        "--change-directions", "Even if it drops a direction of the last version, or its default.", False
    ),
) -> None:
    """Write the next numbered version, for TF Serving, `serve` or CTranslate2, and print its folder."""
    if kind == "savedmodel" and quantization == "int8":
        raise UserError(
            "--quantization int8 is for --format ctranslate2 or onnx. A SavedModel cannot have it."
        )
    inexact = (kind, quantization) == ("onnx", "int8")
    if selection.given and not inexact:
        raise UserError("A corpus only serves to measure int8 in ONNX. Ask for that, or drop the corpus.")
    from keras_transformer.evaluation.scores import check_cost

    # A GPU rounds products to TF32, which would use up the checks' tolerance.
    hide_gpus()
    info, weights = read_folder(model)
    pairs, language = _test_pairs(model, info, selection) if inexact else ([], None)
    check = partial(check_cost, pairs=pairs, language=language)
    count = len(info.directions.pairs())
    logger.info(f"Exporting {model}, with {count:,} directions." if count > 1 else f"Exporting {model}.")
    if kind == "onnx":
        from keras_transformer.export.onnx_model import export_onnx

        print(export_onnx(info, weights, base_path, quantization, check, change_directions))
        return
    import_frameworks()
    from keras_transformer.models.store import in_keras

    bundle = in_keras(info, weights)
    del weights  # Keras has copies.
    if kind == "ctranslate2":
        from keras_transformer.export.ctranslate2_model import export_ctranslate2

        print(export_ctranslate2(bundle, base_path, quantization, change_directions))
    else:
        require_decoding()
        from keras_transformer.export.saved_model import export_saved_model

        print(export_saved_model(bundle, base_path, change_directions))


def _test_pairs(model: Path, info: ModelInfo, selection: CorpusSelection) -> tuple[list, str | None]:
    """The given corpus, or some of the run's validation pairs if it has any, or texts with no reference."""
    offered = info.directions
    test_sets = selection.test_sets(offered.pairs()) if selection.given else []
    if not test_sets and (model / TRAINING).is_dir() and find_spec("keras"):
        import_frameworks()
        from keras_transformer.training.plan import RunFolder
        from keras_transformer.training.preparation import PreparedData

        if prepared := PreparedData.find(RunFolder(model).data):
            named = {name: own for name, own in prepared.validation.items() if own}
            for name, own in named.items():
                stride = math.ceil(len(own) * len(named) / _SAMPLED_PAIRS)
                test_sets.append(TestSet(own[::stride], prepared.languages.get(name, info.languages)))
    if not test_sets:
        made_up: list = [(text, None) for text in sample_texts(info.tokenizer)]
        test_sets = [TestSet(made_up, next(iter(offered.pairs()), None))]
    targets = {one.target for one in test_sets}
    language = targets.pop() if len(targets) == 1 else None
    if not offered.has_choice:
        return [pair for one in test_sets for pair in one.pairs], language
    by_direction: dict[Direction, list] = {}
    for pairs, languages in test_sets:
        direction = offered.choose(LanguageRequest(*languages or ()))
        tag = offered.tag(direction)
        by_direction.setdefault(direction, []).extend((tag + source, target) for source, target in pairs)
    names = (" to ".join(one.languages or ["texts as they are"]) for one in by_direction)
    logger.info(f"The cost is measured on {listing(names)}.")
    # The directions take turns, since only the first pairs are used.
    return [pair for turn in zip_longest(*by_direction.values()) for pair in turn if pair], language


def import_(
    name: Annotated[
        str, typer.Argument(metavar="NAME_OR_FOLDER", help="On Hugging Face, or on this machine.")
    ],
    out: Path = flag("--out MODEL", "The model folder to write.", default=...),
    prefix: str = flag("--prefix TEXT", "Goes before every input.", ""),
    languages: tuple[str, str] | None = flag("--languages SRC TGT", "Its direction, or its default one."),
) -> None:
    """Turn a published OPUS-MT, NLLB, M2M-100, MADLAD, T5 or BART checkpoint into a model folder."""
    from keras_transformer.pretrained.importing import folder_in_use, import_to_folder
    from keras_transformer.pretrained.languages import describe

    if kind_of(out) in (Kind.MODEL, Kind.UNFINISHED_RUN):
        raise folder_in_use(out)
    logger.info(f"Importing {name}.")
    info = import_to_folder(name, prefix, languages, out)
    size = sum(math.prod(shape) for _, shape in weight_shapes(info.config))
    logger.info(f"Licence: {info.history['parent']['licence']}.")
    if info.directions.has_choice:
        default = " to ".join(info.directions.pairs()[0])
        logger.info(f"Directions: {describe(info.directions)}; by default {default}.")
    direction = "" if info.directions.has_choice else describe_direction(info.languages)
    logger.info(f"The model is in {out}: {size:,} parameters{direction}.")
