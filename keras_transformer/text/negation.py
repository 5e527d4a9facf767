"""Counting a text's negations. A near match that differs in one means the opposite."""

from keras_transformer.text.patterns import compiled

# The usual negations of these languages are known.
LANGUAGES = (
    "cs",
    "da",
    "de",
    "en",
    "es",
    "fr",
    "it",
    "ja",
    "ko",
    "nb",
    "nl",
    "no",
    "pt",
    "ro",
    "ru",
    "sv",
    "uk",
    "zh",
)
# One pattern serves all languages, since counts are only compared between texts in the same one.
_WORDS = (
    r"not|no|never|cannot|none|nothing|nobody|neither|nor|without|non\pL*|"
    r"un[^\PLidst]\pL{3,}|un(?:do|s[aeiptu])\pL*|"
    r"dis(?:abl|allow|connect)\pL+|de(?:activat|select)\pL+|invalid|incorrect|impossible|"
    r"nichts?|kein\pL*|nie|niemals|niemand|ohne|deaktivier\pL+|pas|jamais|aucune?|rien|sans|"
    r"nunca|sin|ningun[ao]?|nada|não|sem|nenhuma?|senza|mai|nessun[ao]?|niet|geen|nooit|zonder|"
    r"inte|ikke|ingen|utan|uden|uten|nu|fără|bez|nelze|není|не|нет|ні|без|нельзя|"
    r"δεν|μην|nem|ei|değil|لا|لم|לא|नहीं"
)
_INSIDE_WORDS = "n['’]t|[不没沒无無未]|ない|ません|않|없|못"
# The spaces are doubled first, as RE2 has no word boundary beyond ASCII and cannot look ahead.
SPACING = r"[^\pL\pM'’]+", "  "
NEGATION = f"(?i) (?:{_WORDS}) |{_INSIDE_WORDS}"


def negations(text: str) -> int:
    pattern, replacement = SPACING
    return len(compiled(NEGATION).findall(compiled(pattern).sub(replacement, f" {text} ")))
