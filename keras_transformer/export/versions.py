"""Adding a numbered version to a base path. A server that watches the path switches to it unasked."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from keras_transformer import atomic
from keras_transformer.artifacts import EXPORT_KINDS, Kind, kind_of, list_versions
from keras_transformer.errors import UserError, either
from keras_transformer.languages.directions import Directions, LanguageRequest, stored_directions
from keras_transformer.languages.tags import compatible

_NAMED_DIRECTIONS = 5  # The most that a message lists.


@dataclass(frozen=True)
class NewVersion:
    """An export that is to be written. Making one checks it, so that a refusal comes before the slow work.

    Attributes:
        directions: what it translates, or None if it is no translator.
        change_directions: whether it may drop a direction of the version before it, or have another default.
    """

    base_path: Path
    kind: Kind
    directions: Directions | None
    change_directions: bool = False

    def __post_init__(self) -> None:
        if (found := kind_of(self.base_path)) is Kind.FILE:
            raise UserError(f"{self.base_path} is a file. Name a folder to hold the numbered versions.")
        if found in EXPORT_KINDS:
            raise UserError(f"{self.base_path} is one version of an export. Name the folder above it.")
        self.base_path.mkdir(parents=True, exist_ok=True)
        self._check_earlier_versions()

    @contextmanager
    def writing(self) -> Iterator[tuple[Path, Path]]:
        """Yield a scratch name, and the version that it becomes. Exports to one base path take turns."""
        with atomic.taking_turns(self.base_path) as writing:
            atomic.remove_leftovers(self.base_path)  # Earlier releases gave their scratch folders any name.
            self._check_earlier_versions()  # Another export may have finished since the first check.
            version = self.base_path / str(max([0, *list_versions(self.base_path)]) + 1)
            with writing(version) as scratch:
                yield scratch, version

    def _check_earlier_versions(self) -> None:
        versions = (path for _, path in sorted(list_versions(self.base_path).items()))
        exports = [path for path in versions if kind_of(path) in EXPORT_KINDS]
        if any(kind_of(path) is not self.kind for path in exports):
            raise UserError(f"{self.base_path} holds exports of another format. Name another folder.")
        if not exports or self.change_directions or not (served := stored_directions(exports[-1])):
            return
        if self.directions is None:
            raise UserError(f"{self.base_path} holds the exports of a translator. Name another folder.")
        if change := _change(served, self.directions):
            option = either("change_directions=True", "--change-directions")
            raise UserError(
                f"{exports[-1]} {change}. A server would switch to it at once. "
                f"Name another folder, or pass {option} if you mean that."
            )


def _change(served: Directions, new: Directions) -> str | None:
    """What the clients of `served` would lose with `new`, as part of a message; None if nothing."""
    if not served.languages:
        return None
    default = " to ".join(served.languages)
    if not new.languages:
        return f"translates {default}, and this model's languages are not recorded"
    # Asking the new model tells zh from zh-hant where it has both, which `compatible` does not.
    found = new.find(LanguageRequest(*served.languages))
    if not (found == new.default if found else all(map(compatible, served.languages, new.languages))):
        return f"translates {default} by default, and this model {' to '.join(new.languages)}"
    kept = {served.languages, *new.pairs()}
    lost = [pair for pair in served.pairs() if pair not in kept and not new.find(LanguageRequest(*pair))]
    if not lost:
        return None
    named = ", ".join(map(" to ".join, lost[:_NAMED_DIRECTIONS]))
    more = f" and {len(lost) - _NAMED_DIRECTIONS:,} more" if len(lost) > _NAMED_DIRECTIONS else ""
    return f"translates {named}{more}, and this model does not"
