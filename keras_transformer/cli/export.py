"""The commands `export` and `import`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from keras_transformer.cli.options import with_corpus_flags
from keras_transformer.cli.startup import import_frameworks
from keras_transformer.data.selection import CorpusSelection
from keras_transformer.errors import UserError
from keras_transformer.formats.languages import describe_direction
from keras_transformer.progress import say
from keras_transformer.runtime import require_decoding
from keras_transformer.text.tokenizer import sample_texts


@partial(with_corpus_flags, without=("dataset", "columns"))
def export(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model folder.")],
    base_path: Annotated[Path, typer.Argument(metavar="BASE_PATH", help="The folder of numbered versions.")],
    selection: CorpusSelection,
    kind: Annotated[Literal["savedmodel", "ctranslate2"], typer.Option("--format")] = "savedmodel",
    quantization: Annotated[
        Literal["float32", "bfloat16", "int8"] | None,
        typer.Option(
            help="Of the weights: int8 for ctranslate2; bfloat16 for --fast, which picks it where it pays."
        ),
    ] = None,
    fast: Annotated[
        bool, typer.Option("--fast", help="Trade a little exactness for speed, and print the cost in BLEU.")
    ] = False,
) -> None:
    """Write the next numbered version, for TF Serving, `serve` or CTranslate2, and print its folder."""
    if kind == "savedmodel" and quantization == "int8":
        raise UserError("--quantization int8 is for --format ctranslate2. A SavedModel cannot have it.")
    if quantization == "bfloat16" and not fast:
        raise UserError("--quantization bfloat16 is for a SavedModel, and needs --fast.")
    if fast and kind != "savedmodel":
        raise UserError("--fast is for a SavedModel. For CTranslate2, there is --quantization int8.")
    if selection.given and not fast:
        raise UserError("A corpus only serves to measure --fast. Add that flag, or drop the corpus.")
    import_frameworks()
    from keras_transformer.export.ctranslate2_model import export_ctranslate2
    from keras_transformer.translator import Translator

    translator = Translator.load(model)
    say(f"Exporting {model}.")
    if kind == "ctranslate2":
        print(export_ctranslate2(translator.bundle, base_path, quantization or "float32"))
    elif fast:
        require_decoding()
        from keras_transformer.evaluation.scores import check_fast
        from keras_transformer.export.saved_model import export_saved_model

        pairs, language = (
            selection.all_pairs(translator) if selection.given else _own_pairs(model, translator)
        )
        check = partial(check_fast, pairs=pairs, language=language)
        print(export_saved_model(translator.bundle, base_path, check, quantization))
    else:
        print(translator.export(base_path))


def _own_pairs(model: Path, translator: Any) -> tuple[list, str | None]:
    """The run's validation pairs if the folder still has them, else texts with no reference."""
    from keras_transformer.training.plan import RunFolder
    from keras_transformer.training.preparation import Prepared

    prepared = Prepared.find(RunFolder(model).data)
    pairs = prepared.all_validation() if prepared else []
    language = translator.languages and translator.languages[1]
    return pairs or [(text, None) for text in sample_texts(translator.tokenizer)], language


def import_(
    name: Annotated[
        str, typer.Argument(metavar="NAME_OR_FOLDER", help="On Hugging Face, or on this machine.")
    ],
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The model folder to write.")],
    prefix: Annotated[str, typer.Option(metavar="TEXT", help="Goes before every input.")] = "",
    languages: Annotated[
        tuple[str, str] | None, typer.Option(metavar="SRC TGT", help="By default, what the model declares.")
    ] = None,
) -> None:
    """Turn a published OPUS-MT or T5 checkpoint into a model folder."""
    import_frameworks()
    from keras_transformer.pretrained.importing import import_model

    say(f"Importing {name}.")
    bundle = import_model(name, out, prefix, languages)
    direction = describe_direction(bundle.languages)
    say(f"The model is in {out}: {bundle.model.count_params():,} parameters{direction}.")
