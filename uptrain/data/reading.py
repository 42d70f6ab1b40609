"""What a run settles about a source when it begins, and keeps to at every resume."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reading:
    commit: str | None = None
    """Of a hub dataset. Without one, it is read as it is now."""
    in_file_order: bool = False
    """A hub dataset's shards come one after the other, as in release 0.1.0."""
    chat_tokens: int = 0
    """If the source has chats, a length that most of them fit in."""
