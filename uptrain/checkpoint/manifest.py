"""uptrain.json: how a checkpoint was made."""

import hashlib
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from uptrain.errors import UserError, one_line
from uptrain.runtime.folders import read_json_object

MANIFEST = "uptrain.json"
FORMAT_VERSION = 2


def library_versions(*extra: str) -> dict[str, str]:
    return {name: version(name) for name in ("uptrain", "torch", "transformers", *extra)}


class Source(BaseModel):
    """The model that was first converted, which is also the teacher for uptraining."""

    model: str
    """Its hub name, or the name of its folder without the path."""
    revision: str | None = None
    fingerprint: str | None = None
    folder: Path | None = Field(default=None, exclude=True)
    """Where a manifest of version 1 says it is. That is never written again."""


class Stage(BaseModel):
    """One conversion or training run."""

    command: str
    settings: dict[str, Any]
    data: str | None = None
    """Identifies the source of the text, or each of a mixture's on a line of its own."""
    data_fingerprint: str | None = None
    """SHA-256 of the tokens that were taken from it."""
    results: dict[str, Any] = {}
    versions: dict[str, str] = Field(default_factory=library_versions)


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    source: Source
    stages: list[Stage] = Field(min_length=1)

    @model_validator(mode="after")
    def _from_version_1(self) -> Self:
        """That version held the paths of a local source and of the calibration text."""
        if self.format_version == 1:
            source = self.source
            source.fingerprint = source.revision or self.stages[-1].settings.get("teacher")
            if not source.revision:
                source.folder, source.model = Path(source.model), Path(source.model).name
            for stage in self.stages:
                if stage.settings.get("calibration"):
                    stage.settings["calibration"] = stage.data
            self.format_version = FORMAT_VERSION
        return self

    @property
    def is_fitted(self) -> bool:
        conversions = [stage for stage in self.stages if stage.command == "convert"]
        return bool(conversions) and conversions[-1].settings.get("method") == "fit"

    @property
    def lineage(self) -> str:
        """A name that a conversion shares with everything made from it."""
        digest = hashlib.sha256(self.stages[0].model_dump_json(include={"settings", "data"}).encode()).hexdigest()
        return f"{Path(self.source.model).name[:40]}-{digest[:6]}"


def read_manifest(folder: Path) -> Manifest | None:
    return read_versioned(folder / MANIFEST, Manifest) if (folder / MANIFEST).is_file() else None


def read_versioned[M: BaseModel](path: Path, schema: type[M]) -> M:
    """A schema past version 1 also takes the earlier ones."""
    content = read_json_object(path)
    readable = schema.model_fields["format_version"].default
    if content.get("format_version") not in range(1, readable + 1):
        raise UserError(
            f"{path} has format version {content.get('format_version')}, and this uptrain reads up to "
            f"{readable}. Upgrade uptrain."
        )
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        raise UserError(f"{path} is damaged: {one_line(error)}") from None
