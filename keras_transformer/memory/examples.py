"""Which of a text's near matches guide the model. The constants were chosen on held-out training pairs."""

from collections.abc import Sequence

from keras_transformer.memory.index import terms_of

EXAMPLES = 5  # for one sentence
LEAST_SIMILARITY = 0.3  # If the best match is poorer, there are no examples.
SIMILARITY_WEIGHT = 0.3  # against the share of the text that an example is the first to cover


def choose_examples(words: list[str], candidates: Sequence[tuple[float, list[str]]]) -> list[int]:
    """Indices among the `candidates`, which are similarities and words, best first.

    The runners-up mostly repeat the best match. Entries that have the text's other words tell more.
    """
    if not candidates or candidates[0][0] < LEAST_SIMILARITY:
        return []
    wanted = set(terms_of(words))
    shared = {index: wanted.intersection(terms_of(own)) for index, (_, own) in enumerate(candidates)}
    chosen, covered = [0], shared.pop(0)

    def worth(index: int) -> float:
        return len(shared[index] - covered) / max(len(wanted), 1) + SIMILARITY_WEIGHT * candidates[index][0]

    while shared and len(chosen) < EXAMPLES:
        chosen.append(max(shared, key=worth))
        covered |= shared.pop(chosen[-1])
    return chosen
