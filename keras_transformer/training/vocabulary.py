"""The vocabulary of a model that is trained from scratch, with a tag for each target if it has a choice."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from keras_transformer.languages.directions import Directions, TaskPrompt, groups_of
from keras_transformer.languages.tags import Languages
from keras_transformer.models.config import TransformerConfig
from keras_transformer.progress import logger
from keras_transformer.text.growth import with_marks
from keras_transformer.text.tokenizer import Tokenizer
from keras_transformer.training.preparation import Pairs
from keras_transformer.training.routes import Routes

_MOST_LANGUAGES = 4  # that make the vocabulary larger; beyond that, the output layer would dwarf the rest


def for_one_direction(sample: Pairs, asked: TransformerConfig) -> tuple[Tokenizer, Tokenizer]:
    logger.info(f"Learning the vocabulary from {len(sample):,} pairs.")
    if asked.target_vocab_size is None:
        shared = Tokenizer.train(sample, asked.vocab_size)
        return shared, shared
    sources, targets = zip(*sample, strict=True)
    return Tokenizer.train(sources, asked.vocab_size), Tokenizer.train(targets, asked.target_vocab_size)


def default_size(preset: TransformerConfig, routes: Routes) -> int:
    """A preset's is for two languages. With fewer pieces for each, every sentence would get longer."""
    languages = {language for route in routes.trained for language in route}
    return preset.vocab_size * min(len(languages), _MOST_LANGUAGES) // 2


def for_directions(
    samples: Mapping[Languages | None, Pairs], routes: Routes, asked: TransformerConfig, temperature: float
) -> tuple[Tokenizer, Tokenizer, Directions]:
    """Both sides' tokenizers. A tag before the source names the target (Johnson et al. 2017)."""
    # A sentence that is translated into several languages counts once.
    texts: dict[str, dict[str, None]] = defaultdict(dict)
    for route in dict.fromkeys(routes.training):
        for language, side in zip(route, zip(*samples[route], strict=True), strict=True):
            texts[language].update(dict.fromkeys(side))
    logger.info(
        f"Learning the vocabulary from {sum(map(len, texts.values())):,} texts in {len(texts)} languages."
    )

    def learn(languages: Iterable[str], size: int) -> Tokenizer:
        own = [list(texts[language]) for language in languages]
        most = max(map(len, own))
        # A small language is repeated as it will be in training, so that it gets its share of the pieces.
        repeats = (max(1, round((most / len(one)) ** (1 - 1 / max(temperature, 1)))) for one in own)
        return Tokenizer.train(
            [text for one, times in zip(own, repeats, strict=True) for text in one * times], size
        )

    sources, targets = (list(dict.fromkeys(side)) for side in zip(*routes.trained, strict=True))
    untagged = learn(sources if asked.target_vocab_size else texts, asked.vocab_size - len(targets))
    tokenizer = with_marks(untagged, [f">>{language}<<" for language in targets])
    prompts = {
        route: TaskPrompt(source_mark=untagged.vocab_size + targets.index(route[1]))
        for route in routes.trained
    }
    directions = Directions(routes.trained[0], TaskPrompt(), groups_of(prompts))
    return (
        tokenizer,
        learn(targets, asked.target_vocab_size) if asked.target_vocab_size else tokenizer,
        directions,
    )
