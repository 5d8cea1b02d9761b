"""The base of what is stored as JSON and read back by later releases: descriptions of artifacts, and the manifest."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$", description="SHA-256.")]


class Record(BaseModel):
    """Keys that it does not declare are kept, since a third party's pass or a later release may have added them."""

    model_config = ConfigDict(extra="allow", defer_build=True, populate_by_name=True)

    def to_json(self) -> dict[str, Any]:
        """Return its JSON, without the fields that were never set."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)
