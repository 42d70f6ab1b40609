"""Output folders that appear whole or not at all, and never replace a user's files."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from uptrain.errors import UserError, one_line

LOCK = "uptrain.lock"
FIT = "convert --method fit"
# What shows that a work folder holds something to resume, and which command would do so.
_UNFINISHED = {"train": "run.json", FIT: "fit-*"}


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "uptrain")


def is_occupied(folder: Path) -> bool:
    return folder.exists() and (not folder.is_dir() or any(folder.iterdir()))


def require_free(out: Path) -> None:
    if is_occupied(out):
        raise UserError(f"{out} already exists and is not an empty folder. Choose another --out, or remove it.")
    if os.path.ismount(out.resolve()) or out.resolve() == Path.cwd():
        raise UserError(f"{out} is a mount point or the current folder. Give --out a new folder inside it.")


def require_disk_space(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < size:
        raise UserError(
            f"Not enough disk space in {folder.parent}: {size / 1e9:.1f} GB needed, {free / 1e9:.1f} GB free. "
            "Free some, or choose another --out."
        )


def work_folder_of(out: Path) -> Path:
    """Beside `out`, so that both are on one file system and a rename is atomic."""
    out = out.resolve()
    return out.with_name(f"{out.name}.partial")


def _locked(out: Path) -> BaseFileLock:
    lock = FileLock(work_folder_of(out) / LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another run is writing {out}. Wait for it, or choose another --out.") from None
    return lock


def require_idle(out: Path) -> None:
    if (lock := work_folder_of(out) / LOCK).exists():
        _locked(out).release()
        lock.touch()


@contextmanager
def working_on(out: Path, command: str = "") -> Iterator[Path]:
    """Lock and yield the work folder of `out`. It outlives a failure, so that a rerun can resume from it."""
    work = work_folder_of(out)
    if is_occupied(work) and not (work / LOCK).exists():
        raise UserError(f"{work} is needed for unfinished work but holds other files. Choose another --out.")
    for other, pattern in _UNFINISHED.items():
        if other != command and any(work.glob(pattern)):
            raise UserError(
                f"{work} holds the unfinished work of `uptrain {other}`. Finish that, or choose another --out."
            )
    work.mkdir(parents=True, exist_ok=True)
    lock = _locked(out)
    finished = False
    try:
        yield work
        finished = True
    finally:
        if finished or os.listdir(work) == [LOCK]:  # noqa: PTH208
            shutil.rmtree(work, ignore_errors=True)
            lock.release()
        else:
            lock.release()
            (work / LOCK).touch()  # Marks the folder as ours; some lock implementations remove their file.


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path.parent} has no {path.name}, so it is not a complete checkpoint.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {one_line(error)}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def write_atomically(file: Path, text: str) -> None:
    pending = file.with_name(f"{file.name}.new")
    pending.write_text(text, encoding="utf-8")
    pending.replace(file)


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Why a folder's earlier work doesn't serve for the present settings."""
    return [f"{key} was {before.get(key)}, now {value}" for key, value in now.items() if before.get(key) != value]


@contextmanager
def staged(destination: Path, scratch: Path) -> Iterator[Path]:
    """Yield an empty folder under `scratch` that becomes `destination` if the block succeeds."""
    staging = scratch / f"writing-{destination.name}"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        staging.rename(destination.resolve())  # Fails, rather than overwrites, if files have appeared there.
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def require_permission(path: Path) -> Path:
    """pathlib takes a path that may not be looked at for a missing one, whose name would then go to the hub."""
    try:
        path.stat()
    except PermissionError:
        raise UserError(f"There is no permission to read {path}.") from None
    except OSError, ValueError:
        pass
    return path
