"""Subtitles and gettext catalogues, translated in place. Start at `document.read_document`."""
