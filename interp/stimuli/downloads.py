"""Fetch other people's data from its source, checked against its SHA-256."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from interp.errors import InputError

GITHUB = "https://raw.githubusercontent.com"


@dataclass(frozen=True)
class Release:
    """Files of one commit of a GitHub repository, with their credit and licence."""

    name: str
    credit: str
    licence: str
    repository: str
    commit: str
    files: Mapping[str, tuple[str, str]]  # Our path -> the path in the repository, and the SHA-256.


def fetch(release: Release, file: str) -> Path:
    """The file in `INTERP_DATA_DIR`, or else in the user's cache. It is downloaded if it is not there."""
    import pooch

    remote, sha256 = release.files[file]
    url = f"{GITHUB}/{release.repository}/{release.commit}/{remote}"
    path = Path(os.environ.get("INTERP_DATA_DIR") or pooch.os_cache("interp")).expanduser() / file
    if path.is_file():
        if pooch.file_hash(str(path)) != sha256:
            raise InputError(f"{path} is not the published file: its SHA-256 differs. Remove it to fetch it anew.")
        return path
    sys.stderr.write(f"Fetching {release.name}, by {release.credit}. Licence: {release.licence}.\n")
    try:
        pooch.retrieve(url, sha256, fname=path.name, path=path.parent)
    except ValueError:
        raise InputError(f"{url} is not the published file: its SHA-256 differs. It was not kept.") from None
    except OSError as error:
        raise InputError(
            f"Could not download {url} to {path} ({type(error).__name__}). Put the file there yourself, "
            f"or set INTERP_DATA_DIR to a folder that holds {file}."
        ) from error
    return path
