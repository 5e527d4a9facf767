"""JSON Lines: flat records, or Hugging Face's {"translation": {"en": ..., "de": ...}}."""

import itertools
import json
import re
from collections.abc import Iterator

from keras_transformer.errors import UserError
from keras_transformer.formats.base import MAX_DEPTH, Options, Row
from keras_transformer.formats.files import InputFile, read_lines
from keras_transformer.formats.headings import (
    Columns,
    ambiguous_columns,
    choose_columns,
    holds_prose,
    names_two_sides,
    read_headings,
)
from keras_transformer.formats.report import Pair, Report
from keras_transformer.formats.table import check_width, first_few

# Numbers stay as they were written. Raw tabs and CRs in strings are not valid JSON, but are unambiguous.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]')
_SURROGATE = re.compile("[\ud800-\udfff]")


class JsonLines:
    kind = "JSON Lines"

    def __init__(self, file: InputFile, options: Options) -> None:
        self._file, self._encoding = file, options.encoding
        sample = first_few((record for _, record in self._records()), lambda record: len(str(record)))
        # The keys' order can set the direction, so a record that lacks one must not decide it.
        fullest_first = sorted(sample, key=len, reverse=True)
        keys = list(dict.fromkeys(key for record in fullest_first for key in record))
        check_width(file, len(keys))
        rows = [[record.get(key, "") for key in keys] for record in sample]
        headings = read_headings(keys, rows, options.languages)
        self._note = None
        if options.columns or names_two_sides(headings):
            columns = choose_columns(str(file), keys, headings, options)
        else:
            texts = [index for index in range(len(keys)) if len(keys) == 2 or holds_prose(rows, index)]
            if len(keys) < 2:
                raise UserError(f'{file} has no pairs. Each line should be like {{"en": "Yes", "de": "Ja"}}.')
            if len(texts) != 2:
                raise ambiguous_columns(str(file), keys)
            columns = Columns(texts[0], texts[1], options.languages)
            self._note = (
                f"In {file}, {keys[texts[0]]!r} is read as the source and {keys[texts[1]]!r} as the target. "
                "--columns SRC TGT picks others."
            )
        self._keys = keys[columns.source], keys[columns.target]
        self.languages = columns.languages

    def rows(self, report: Report) -> Iterator[Row]:
        if self._note:
            report.note(self._note)
        for line, record in self._records():
            source, target = record.get(self._keys[0], ""), record.get(self._keys[1], "")
            if not (source.strip() and target.strip()):
                report.skip("source or target missing", Pair(source, target, line))
            elif _SURROGATE.search(source) or _SURROGATE.search(target):
                report.skip("half a character, in a \\u escape", Pair(source, target, line))
            else:
                yield source, target, line

    def _records(self) -> Iterator[tuple[int, dict[str, str]]]:
        """The text fields of each line, under keys in lower case."""
        for number, line in enumerate(read_lines(self._file, self._encoding), 1):
            if not line.strip():
                continue
            record = self._decode(line, number)
            if isinstance(record, list) and all(isinstance(item, str) for item in record):
                record = {str(place): item for place, item in enumerate(record, 1)}
            if not isinstance(record, dict):
                raise self._malformed(number, "not one object")
            if isinstance(record.get("translation"), dict):
                record = record["translation"]
            yield number, {key.lower(): value for key, value in record.items() if isinstance(value, str)}

    def _decode(self, line: str, number: int) -> object:
        if line.count("{") + line.count("[") > MAX_DEPTH:
            steps = ((token[0] in "[{") - (token[0] in "]}") for token in _STRING_OR_BRACKET.findall(line))
            if any(depth > MAX_DEPTH for depth in itertools.accumulate(steps)):
                raise self._malformed(number, f"nested deeper than the limit of {MAX_DEPTH} levels")
        try:
            return _DECODER.decode(line)
        except json.JSONDecodeError as error:
            raise self._malformed(number, f"not valid JSON ({error.msg}, column {error.colno})") from None

    def _malformed(self, number: int, problem: str) -> UserError:
        return UserError(
            f"{self._file}, line {number}: {problem}. JSON Lines has one whole object on each line, with "
            "nothing between them; `jq -c '.[]'` converts a JSON array."
        )
