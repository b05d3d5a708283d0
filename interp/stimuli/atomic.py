"""Writing a file so that it appears whole or not at all. Every file of the package is written so."""

import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from interp.arguments import LONGEST_NAME
from interp.errors import InputError


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Let `write` make a draft, which is a file or a folder of files, and then rename the draft to `path`.

    If `write` fails, whatever was at `path` stays as it was. A file that is replaced keeps its permissions.
    """
    name = f".{path.name}.draft"
    if len(os.fsencode(name)) > LONGEST_NAME:
        name = f".{zlib.crc32(os.fsencode(name))}.draft"
    draft = path.with_name(name)
    _remove(draft)
    try:
        write(draft)
        for file in draft.iterdir() if draft.is_dir() else [draft]:
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        if path.is_file():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        _remove(draft)


def write_file(path: Path, content: bytes) -> Path:
    """Write to a path that the user named. A file that is there is replaced, unless it is read-only."""
    with writing_to(path):
        require_replaceable(path)
        # A link stays a link, and the file that it points to gets the content.
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, lambda draft: draft.write_bytes(content))
    return path


def require_replaceable(path: Path) -> None:
    """Refuse a folder, a device or a read-only file. Renaming a draft over one would not ask for its permission."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file in it.")
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path} is not an ordinary file. Choose another name.")
    # os.access lets an administrator write to any file, so the mode is looked at too.
    if not os.access(path, os.W_OK) or not path.stat().st_mode & 0o222:
        raise InputError(f"Cannot write {path}: the file is read-only. Choose another name, or make it writable.")


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turn the system's errors in writing to `path`, such as a full disk, into an `InputError`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from None


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
