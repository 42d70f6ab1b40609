"""Recipes and suites: YAML files that are the user's own, or shipped and found by name."""

from pathlib import Path
from typing import Any

import yaml

from uptrain.errors import UserError, one_line


class _Loader(yaml.SafeLoader):
    """PyYAML silently keeps the last of two equal keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for position, (key, _) in enumerate(node.value):
            if key.value in keys[:position]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def shipped(folder: str) -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel carries them inside the package; a checkout keeps them beside it.
    root = package if (package / folder).is_dir() else package.parent
    return {file.stem: file for file in sorted((root / folder).glob("*.yaml"))}


def find_yaml(name: str, kind: str, by_name: dict[str, Path]) -> Path:
    if (path := Path(name).expanduser()).is_file():
        return path
    if name not in by_name:
        raise UserError(f"There is no {kind} {name}. Give a YAML file, or one of: {', '.join(by_name)}.")
    return by_name[name]


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as stream:
            return yaml.load(stream, _Loader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {one_line(error)}") from None
