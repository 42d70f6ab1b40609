"""Find the text or the chat in a record."""

from collections.abc import Collection
from typing import Any

from uptrain.errors import UserError

Chat = list[dict[str, Any]]
Document = str | Chat

_TEXT, CHAT = "text", "messages"
# Names that corpora give their one text column. Guessing from a record's values could train on its ids instead.
_OTHER_NAMES = (_TEXT, "content", "raw_content", "body", "document", "article", "code")


def field_among(names: Collection[str], wanted: str | None, where: str) -> str:
    """`wanted` is the field that the user named, if any."""
    usual = [name for name in (_TEXT, CHAT) if name in names][:1] or [n for n in names if n.lower() in _OTHER_NAMES]
    found = [name for name in names if name == wanted] if wanted else usual
    if len(found) != 1:
        raise UserError(
            f'{where}: each record needs one "{wanted or _TEXT}" field, but it has {", ".join(names) or "none"}. '
            "Name the field that holds the text after the data, as in DATA#FIELD."
        )
    return found[0]


def document_of(record: dict[str, Any], wanted: str | None, where: str) -> Document:
    # Tables of both kinds of record leave the other kind's column empty.
    field = CHAT if not wanted and record.get(CHAT) and not record.get(_TEXT) else field_among(record, wanted, where)
    value = record[field]
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value):
        return value or ""
    kind = 'a list of objects, each with a "role" and "content"' if field == CHAT else "a string"
    raise UserError(f'{where}: "{field}" must be {kind}, not {type(value).__name__} {str(value)[:40]}.')
