"""What must reach the output as it is, as RE2 patterns for an engine to apply."""

_PRINTF = (
    r"%(?:\(\w+\)|\d+\$)?[-+#0']*(?:\d+|\*)?(?:\.(?:\d+|\*))?(?:<PRI\w+>|(?:hh|ll|[hlLqjzt])?[a-zA-Z]\b|@)"
)
# Where a program will put a value.
PLACEHOLDER = "|".join(
    [
        r"%%",
        _PRINTF,
        r"%L?\d+\b",  # Qt
        r"\{\{[^{}]*\}\}",
        r"[$%]?\{[\w.\[\]]*(?:![rsa])?(?:[:,][^{}]*)?\}",
        r"\$[A-Za-z_]\w*",
    ]
)
