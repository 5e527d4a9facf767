"""LibreTranslate's API, over all served translators."""
