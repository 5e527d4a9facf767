"""Files in and out: parallel text, tables, translation memories, gettext catalogues and subtitles."""
