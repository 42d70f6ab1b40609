"""Find the text, the chat or the token ids in a record."""

import dataclasses
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from uptrain.data.faults import OnFault, refuse
from uptrain.errors import UserError

Record = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    turns: list[Record]
    tools: list[Record] | None = None
    where: str = dataclasses.field(default="a chat", compare=False)


Document = str | Chat | tuple[int, ...]

_TEXT, _MESSAGES, _IDS = "text", "messages", "input_ids"
CHAT_FIELDS = (_MESSAGES, "tools")
CHATS = (_MESSAGES, "conversations")
# Names that corpora give their one text column. Guessing from a record's values could train on its ids instead.
_OTHER_NAMES = (_TEXT, "content", "raw_content", "body", "document", "article", "code")
# Fields that make up one text together, with what goes between them. Alpaca's input may be absent.
_PARTS = {("prompt", "completion"): "", ("instruction", "input", "output"): "\n\n", ("instruction", "output"): "\n\n"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_RECORDS_JUDGED = 32


def fields_among(names: Collection[str], wanted: str | None, where: str) -> tuple[str, ...]:
    """The fields that hold the document. `wanted` is the one that the user named, if any."""
    if len(found := _candidates(names, wanted)) != 1:
        raise UserError(
            f'{where}: each record needs one "{wanted or _TEXT}" field, but it has {", ".join(names) or "none"}. '
            "Name the field that holds the text after the data, as in DATA#FIELD."
        )
    return found[0]


def names_a_document(names: Collection[str], wanted: str | None) -> bool:
    return bool(_candidates(names, wanted))


def _candidates(names: Collection[str], wanted: str | None) -> Sequence[tuple[str, ...]]:
    named = [wanted] if wanted else [_TEXT, *CHATS]
    found: Sequence[tuple[str, ...]] = [(name,) for name in named if name in names][:1]
    if not wanted:
        found = found or [(name,) for name in names if name.lower() in _OTHER_NAMES]
        found = found or [parts for parts in (*_PARTS, (_IDS,)) if set(parts) <= set(names)][:1]
    return found


def documents_of(
    records: Iterable[tuple[str, Record]], wanted: str | None, on_fault: OnFault = refuse
) -> Iterator[Document]:
    """Each record comes after its place in words."""
    for where, record in judged(records, wanted):
        yield from document_in(record, wanted, where, on_fault)


def judged[Placed: tuple[Any, ...]](records: Iterable[Placed], wanted: str | None) -> Iterator[Placed]:
    """The same records, once the first few have shown that the field to be read is the right one.

    Each item has where a record is in words, the record, and anything else.
    """
    records = iter(records)
    first = list(islice(records, _RECORDS_JUDGED))
    if not wanted and (plain := [(each[0], each[1]) for each in first if len(_candidates(each[1], None)) == 1]):
        _require_no_longer_field(plain)
    return chain(first, records)


def document_in(record: Record, wanted: str | None, where: str, on_fault: OnFault) -> list[Document]:
    """The one document, or none after a fault."""
    try:
        return [_document_of(record, wanted, where)]
    except UserError as fault:
        on_fault(fault, "a record")
    except RecursionError:
        on_fault(UserError(f"{where}: the nesting is too deep."), "a record")
    return []


def _require_no_longer_field(records: list[tuple[str, Record]]) -> None:
    """A field called `code` or `body` can be a mere label."""
    where, first = records[0]
    field = fields_among(first, None, where)[0]
    sizes: Counter[str] = Counter()
    for _, record in records:
        sizes.update({name: len(value) for name, value in record.items() if isinstance(value, str)})
    if field.lower() in _OTHER_NAMES[1:] and (longer := [name for name in sizes if sizes[name] > sizes[field]]):
        raise UserError(
            f'{where}: the text could be in the field "{field}" or in the longer "{longer[0]}". '
            "Name the right one after the data, as in DATA#FIELD."
        )


def _document_of(record: Record, wanted: str | None, where: str) -> Document:
    # Tables of both kinds of record leave the other kind's column empty.
    is_chat = not wanted and record.get(_MESSAGES) and not record.get(_TEXT)
    fields = (_MESSAGES,) if is_chat else fields_among(record, wanted, where)
    values = [record[field] for field in fields if record[field] not in (None, "", [])]
    if fields[0] in CHATS and values and isinstance(values[0], str):
        values = [_parsed(values[0], fields[0], where)]
    elif all(isinstance(value, str) for value in values):
        return _PARTS.get(fields, "").join(values)
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    if (
        fields[0] in (_IDS, wanted)
        and isinstance(values[0], list)
        and items
        and all(type(item) is int for item in items)
    ):
        return tuple(items)
    if items and all(isinstance(turn, dict) and ("role" in turn or {"from", "value"} <= turn.keys()) for turn in items):
        tools = record.get("tools") or None
        tools = _parsed(tools, "tools", where) if isinstance(tools, str) else tools
        return Chat([_turn(turn, where) for turn in _without_nulls(items)], _without_nulls(tools), where)
    kind = 'a list of objects, each with a "role" and "content"' if fields[0] in CHATS else "a string"
    raise UserError(f'{where}: "{fields[0]}" must be {kind}, not {type(values[0]).__name__} {str(values[0])[:40]}.')


def _parsed(text: str, field: str, where: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise UserError(f'{where}: "{field}" is a string that is not JSON: {text[:40]}.') from None


def _turn(turn: Record, where: str) -> Record:
    if "role" not in turn:
        turn = {"role": _SHAREGPT_ROLES.get(str(turn.get("from")), turn.get("from")), "content": turn.get("value")}
    content = turn.get("content") or ""
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise UserError(f"{where}: a turn has a part that is not text, such as an image.")
        content = "".join(part["text"] for part in content)
    return turn | {"content": content}


def _without_nulls(value: Any) -> Any:
    """Parquet and Arrow give every object the keys of all the others, and a template would print those."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
