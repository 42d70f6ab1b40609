"""Recipes and suites: YAML files that are the user's own, or shipped and found by name."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from uptrain.errors import UserError, one_line

DEFAULT_RECIPE, NO_RECIPE = Path("uptrain.yaml"), "none"
MAX_CHARACTERS = 250_000
_GUESSED_TYPES = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _Loader(yaml.SafeLoader):
    """Values stay text, as flags do, for the schema to read. YAML itself would take the folder 0101 for 65."""

    yaml_implicit_resolvers = {
        start: [(tag, pattern) for tag, pattern in resolvers if tag in _GUESSED_TYPES]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> Any:
        _require_bounded(node)
        return super().construct_document(node)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML silently keeps the last of two equal keys."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return node


def _require_bounded(root: yaml.Node) -> None:
    """A few aliases of aliases can stand for billions of values, or for themselves."""
    waiting, size = [root], 0
    while waiting:
        node = waiting.pop()
        size += len(node.value)
        if size > MAX_CHARACTERS:
            raise yaml.YAMLError(f"its aliases expand to over {MAX_CHARACTERS:,} characters")
        if isinstance(node, yaml.CollectionNode):
            waiting += [part for item in node.value for part in (item if isinstance(item, tuple) else [item])]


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
    if path.stat().st_size > MAX_CHARACTERS:
        raise UserError(f"{path} has over {MAX_CHARACTERS:,} bytes, which is too large for a file of settings.")
    content = path.read_bytes()
    try:
        return yaml.load(_as_typed(content.decode(json.detect_encoding(content))), _Loader)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply for a file of settings.") from None
    except (yaml.YAMLError, ValueError) as error:
        problem = one_line(error).replace('in "<unicode string>", ', "at ")
        raise UserError(f"{path} is not valid YAML: {problem}") from None


def without_blanks(section: dict[str, Any]) -> dict[str, Any]:
    """A key with no value leaves its setting alone."""
    return {key: value for key, value in section.items() if value is not None}


def _as_typed(text: str) -> str:
    """Without what editors and web pages add: a code fence, tabs in the indent and no-break spaces."""
    text = re.sub(r"(?m)^```.*", "", text).replace(":\xa0", ": ")
    return re.sub(r"(?m)^[ \t\xa0]+", lambda indent: indent[0].replace("\xa0", " ").expandtabs(), text)
