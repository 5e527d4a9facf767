"""Single files from the Hugging Face hub. Its client caches them and shows the progress."""

from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id

from keras_transformer.errors import UserError


def is_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


def commit_of(path: Path) -> str:
    """The commit that a downloaded file is from: the cache keeps it in `snapshots/COMMIT/`."""
    return path.parent.name


def download(repository: str, name: str, commit: str | None = None) -> Path | None:
    """The file's place in the cache, or None if the repository is known not to have it."""
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=commit))
    except errors.GatedRepoError:
        raise UserError(
            f"{repository} is gated, so {name} cannot be downloaded. Accept its terms on Hugging Face, and "
            "set HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError:
        raise UserError(
            f"{repository} is neither a folder nor a public model on Hugging Face. Check the spelling; for a "
            "private model, set HF_TOKEN."
        ) from None
    except Exception as error:  # the client lets through those of its HTTP library, and of the disk
        cause = error.__cause__ or error
        if _is_absent(error, repository, name, commit):
            return None
        reason = str(cause).partition("\n")[0].rstrip(".") or type(cause).__name__
        raise UserError(
            f"{name} of {repository} could not be downloaded: {reason}. Check the connection, or download "
            "the model elsewhere and name its folder."
        ) from None


def _is_absent(error: Exception, repository: str, name: str, commit: str | None) -> bool:
    # Mirrors answer with a bare 404, which the client reports as a lost connection.
    for link in (error, error.__cause__):
        if isinstance(link, errors.HfHubHTTPError) and link.response.status_code == 404:
            return True
    # Offline, the cache may remember that the file does not exist.
    cached = huggingface_hub.try_to_load_from_cache(repository, name, revision=commit)
    return cached is huggingface_hub._CACHED_NO_EXIST
