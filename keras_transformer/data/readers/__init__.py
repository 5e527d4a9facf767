"""The file formats that a corpus can come in."""
