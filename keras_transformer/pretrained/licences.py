"""The terms under which a model was published."""

import re
from typing import NamedTuple

from keras_transformer.pretrained.published import PublishedModel

# As the families' makers state them, in Hugging Face's spelling.
_OF_FAMILY = {
    "OPUS-MT": "apache-2.0 or cc-by-4.0",
    **dict.fromkeys(("T5", "mT5", "MADLAD-400", "BART"), "apache-2.0"),
    **dict.fromkeys(("mBART-50", "M2M-100"), "mit"),
    "NLLB-200": "cc-by-nc-4.0",
}
_NON_COMMERCIAL = re.compile(r"(?<![a-z])nc(?![a-z])|non.?commercial|research", re.IGNORECASE)


class Licence(NamedTuple):
    """What is known of a model's licence, and a warning if it may forbid commercial use."""

    text: str
    warning: str | None


def read_licence(published: PublishedModel, family: str) -> Licence:
    card, usual = published.card, _OF_FAMILY[family]
    stated = card.get("license_name") or card.get("license")
    text = ", ".join(map(str, stated)) if isinstance(stated, list) else str(stated or "")
    text = "".join(filter(str.isprintable, text))[:200]
    warning = None
    if _NON_COMMERCIAL.search(text):
        warning = f"{published.name} is for non-commercial use only: its licence is {text}."
    elif _NON_COMMERCIAL.search(usual):
        warning = (
            f"{published.name} is an {family} model. Those, and models fine-tuned from them, are for "
            f"non-commercial use only: their licence is {usual}."
        )
    return Licence(text or f"not stated; the original {family} models have {usual}", warning)
