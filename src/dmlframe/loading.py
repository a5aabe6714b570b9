"""Opening a model file."""

from __future__ import annotations

from typing import Any

from dmlframe.core.errors import DMLError
from dmlframe.effects.policy import Policy
from dmlframe.effects.policy_stored import StoredPolicy
from dmlframe.effects.stored import StoredCate
from dmlframe.report.curve import Cate
from dmlframe.saving import files


def load(path: files.Location) -> Any:
    """The model that `save` wrote, ready to `predict`. The file is only data, so opening it runs no code.

    Args:
        path: A local file.
    """
    stored = files.read(path)
    if isinstance(stored, StoredCate):
        return Cate._opened(stored)
    if isinstance(stored, StoredPolicy):
        return Policy._opened(stored)
    raise DMLError(f"{str(path)!r} holds a {stored.kind!r}, which is only a part of a model. Save the model again.")
