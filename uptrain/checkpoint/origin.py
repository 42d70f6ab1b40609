"""Name a checkpoint's source without a path, and find it again by its content."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from uptrain.checkpoint.location import locate
from uptrain.checkpoint.manifest import Source
from uptrain.checkpoint.reader import Checkpoint, open_checkpoint
from uptrain.errors import UserError
from uptrain.runtime.folders import user_cache, write_atomically
from uptrain.runtime.progress import log


def as_source(checkpoint: Checkpoint) -> Source:
    """Checkpoints get published, so the place of a local source is noted in the user's cache instead."""
    location = checkpoint.location
    if not location.revision:
        note = _note_of(checkpoint.fingerprint)
        with suppress(OSError):  # Without the note, it is still found nearby or by --teacher.
            note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            places = dict.fromkeys([location.folder, *_noted_places(checkpoint.fingerprint)])
            write_atomically(note, "\n".join(map(str, places)))
    return Source(model=location.public_name, revision=location.revision, fingerprint=checkpoint.fingerprint)


def handed_on(source: Source, made: Path) -> Source:
    """For a new manifest. A source that version 1 knew only by its path is known by its content from now on."""
    if source.folder:
        with suppress(UserError):
            return as_source(find_source(source, made))
    return source


def find_source(source: Source, made: Path) -> Checkpoint:
    """The model that the checkpoint in `made` came from, and never another that has taken its place."""
    if source.revision:
        return open_checkpoint(locate(source.model, source.revision))
    problem = f"{source.model} is no longer where it was."
    for folder in dict.fromkeys(_likely_places(source, made)):
        try:
            if folder == made or not (folder / "config.json").is_file():
                continue
            found = open_checkpoint(locate(str(folder)))
        except (UserError, OSError) as error:
            problem = str(error)
            continue
        if source.fingerprint is None:
            log.warning("%s is too old to record its source's content, so %s is taken for it.", made, folder)
            return found
        if found.fingerprint == source.fingerprint or found.former_fingerprint == source.fingerprint:
            return found
        problem = f"{folder} is not the model that it was made from: its weights, config or tokenizer have changed."
    raise UserError(problem)


def _likely_places(source: Source, made: Path) -> Iterator[Path]:
    if source.folder:
        yield source.folder
    if source.fingerprint:
        yield from _noted_places(source.fingerprint)
        # Folders tend to move together, and another machine has no note.
        yield from (folder / source.model for folder in (*made.parents, Path.cwd()))


def _note_of(fingerprint: str) -> Path:
    return user_cache() / "sources" / fingerprint


def _noted_places(fingerprint: str) -> list[Path]:
    try:
        return list(map(Path, _note_of(fingerprint).read_text(encoding="utf-8").splitlines()))
    except OSError, ValueError:
        return []
