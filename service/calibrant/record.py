"""Base classes for what users write and what Calibrant stores."""

from collections.abc import Callable
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationInfo, WrapValidator

Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
FROM_SERVER = "from a server"  # As the context of validation.

Known = TypeVar("Known")


def _keep_unknown(value: Any, validate: Callable[[Any], Any], info: ValidationInfo) -> Any:
    return value if info.context == FROM_SERVER and isinstance(value, str) else validate(value)


Open = Annotated[Known, WrapValidator(_keep_unknown)]  # Words to which a later server may add.


def is_absent(value: object) -> bool:
    """For `exclude_if`: a field that few jobs have is left out of what the others store."""
    return not value


class Record(BaseModel):
    """Stored or sent by Calibrant. Unknown fields are ignored, so a newer writer does not break a reader."""

    model_config = ConfigDict(frozen=True, extra="ignore")

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Options(BaseModel):
    """Written by a user. An unknown field is most likely a typing mistake, so it is refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Problem(Record):
    """An error or a warning: a stable code for programs and a message for people."""

    code: str
    message: str


class StoredFile(Record):
    """An immutable object in the store."""

    key: str
    sha256: str
    size: int
