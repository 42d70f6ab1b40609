"""Commands to suggest, which work as they are printed."""

import shlex
import shutil
import sys
from itertools import chain, count
from pathlib import Path

from uptrain.runtime.folders import is_occupied, work_folder_of


def command_line(*arguments: object) -> str:
    """The environment that is running may not be activated, and then `uptrain` is missing or is another's."""
    found = shutil.which("uptrain")
    is_ours = found and (Path(found).parent == Path(sys.executable).parent or found == sys.argv[0])
    return shlex.join([*(["uptrain"] if is_ours else [sys.executable, "-m", "uptrain"]), *map(str, arguments)])


def unused_beside(folder: Path, suffix: str) -> Path:
    """A name for the next command's --out."""
    names = (Path(f"{folder}-{suffix}{ending}") for ending in chain([""], (f"-{number}" for number in count(2))))
    return next(name for name in names if not is_occupied(name) and not work_folder_of(name).exists())
