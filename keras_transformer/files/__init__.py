"""From files to text: encodings, archives, safe XML and gettext entries."""
