"""The model file: a zip of `model.json` and `arrays.bin`. Nothing in it is run, imported or unpickled."""

from __future__ import annotations

import io
import json
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

import cloudpickle

from dmlframe.core.errors import DMLError, listed
from dmlframe.core.machine import usable_memory
from dmlframe.design.computed import Computed
from dmlframe.saving.kinds import DamagedError, Reader, Stored, UnknownKindError, Writer, require
from dmlframe.saving.steps import Borrowed

FORMAT = 1
_MARK, _DESCRIPTION, _ARRAYS = "dmlframe", "model.json", "arrays.bin"
_GROWTH = 8  # bytes in memory for one in the file
_BROKEN = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)
_MALFORMED = (LookupError, TypeError, ValueError, OverflowError, RecursionError)

Location = str | os.PathLike[str]


def save(model: Stored, path: Location) -> None:
    """Write beside the old file, and replace it in one step."""
    content, attached = _packed(model)
    if attached:
        raise DMLError(_why_not(attached))
    target = Path(os.path.realpath(_path(path)))
    if target.exists() and not target.is_file():
        raise DMLError(f"{str(path)!r} is not a file. Give the model a file's name, such as 'uplift.dml'.")
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            with suppress(OSError):  # a new file has no permissions to keep
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise DMLError(f"The model cannot be written to {str(path)!r}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def read(path: Location) -> Stored:
    try:
        with _path(path).open("rb") as file:
            return _unpacked(file, repr(str(path)), [])
    except OSError as error:
        raise DMLError(f"The model file {str(path)!r} cannot be read: {error.strerror}.") from error


class PicklesAsFile:
    """A public model whose pickle holds only its stored form. It never changes, so a copy of it is the model itself."""

    _stored: Any

    @classmethod
    def _opened(cls, stored: Any) -> Self:
        """The model that a file or a pickle held."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        """The file's content, and by value what no file can hold."""
        content, attached = _packed(self._stored)
        return _unpickled, (type(self)._opened, content, cloudpickle.dumps(attached))

    def __copy__(self) -> Self:
        """A copy by way of `__reduce__` would lose the fit."""
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def _unpickled(opener: Callable[[Any], Any], content: bytes, attached: bytes) -> Any:
    return opener(_unpacked(io.BytesIO(content), "The pickle", cloudpickle.loads(attached)))


def _path(path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise DMLError(f"A model's path is text or a Path, not a {type(path).__name__}.")
    if "://" in str(path):
        raise DMLError(f"A model's path names a local file, not {str(path)!r}. Copy the file there or from there.")
    return Path(path).expanduser()


def _why_not(attached: list[Any]) -> str:
    if borrowed := [each for each in attached if isinstance(each, Borrowed)]:
        return (
            f"This model rests on {borrowed[0].label}, which is another library's code, and a model file holds only "
            "data. Use pickle or joblib, or fit one of dmlframe's own learners."
        )
    if computed := [each for each in attached if isinstance(each, Computed)]:
        return (
            f"This model computes {listed(computed)} by an expression or a formula, and a model file holds no code. "
            "Add the values as a column before fitting and before predicting, or use pickle."
        )
    return f"A model file names columns by text or whole numbers, not {listed(attached)}. Rename them, or use pickle."


def _packed(model: Stored) -> tuple[bytes, list[Any]]:
    writer, content = Writer(), io.BytesIO()
    description = json.dumps({"made_by": _MARK, "format": FORMAT, "model": writer.plain(model)}, allow_nan=False)
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in (_DESCRIPTION, description.encode()), (_ARRAYS, bytes(writer.arrays)):
            # A bare ZipInfo has a fixed date, so equal models give equal files.
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return content.getvalue(), writer.attached


def _unpacked(file: IO[bytes], name: str, attached: list[Any]) -> Stored:
    foreign = f"{name} is not a dmlframe model file. Those are written by a model's save()."
    upgrade = "Upgrade dmlframe to open it."
    if not b"PK".startswith(start := file.read(2)):
        raise DMLError(foreign + (" It looks like a pickle, which load never opens." if start[0] == 0x80 else ""))
    try:
        with zipfile.ZipFile(file) as archive:
            if _DESCRIPTION not in archive.namelist():
                raise DMLError(foreign)
            if (size := sum(each.file_size for each in archive.infolist())) * _GROWTH > usable_memory():
                raise DMLError(f"{name} unpacks to {size / 1e9:.3g} GB, which is too large for this machine's memory.")
            description = json.loads(archive.read(_DESCRIPTION))
            if not isinstance(description, dict) or description.get("made_by") != _MARK:
                raise DMLError(foreign)
            if isinstance(version := description.get("format"), int) and version > FORMAT:
                raise DMLError(f"{name} has format {version}, and this release reads up to format {FORMAT}. {upgrade}")
            arrays = archive.read(_ARRAYS)
    except DMLError:
        raise
    except (*_BROKEN, KeyError):
        raise _damaged(name, "its archive cannot be unpacked") from None
    try:
        require(version == FORMAT, "it names no format")
        return Reader(arrays, attached).value(description["model"], Stored)
    except UnknownKindError as error:
        raise DMLError(f"{name} holds a {str(error)!r}, which is newer than this release. {upgrade}") from None
    except (DamagedError, *_MALFORMED) as error:
        cause = error if isinstance(error, DamagedError) else "its description is malformed"
        raise _damaged(name, cause) from None


def _damaged(name: str, cause: object) -> DMLError:
    return DMLError(f"{name} is cut short or damaged: {cause}. Copy or save it again.")
