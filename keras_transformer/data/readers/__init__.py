"""One reader for each corpus format. `formats.open_file` picks among them."""
