"""Numbers as people write them."""

import re
from decimal import Decimal, InvalidOperation

GIB = 2**30
LARGEST_COUNT = 10**15
_SUFFIXES = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_BINARY_SUFFIXES = {"k": 2**10, "m": 2**20}


def parse_count(value: object) -> object:
    """Read an amount such as `500M`, `2e9` or `1,000` as an integer."""
    return _whole_number(value, _SUFFIXES)


def parse_length(value: object) -> object:
    """Read a sequence or batch of `128k` as 131,072 tokens, as model makers mean it."""
    return _whole_number(value, _SUFFIXES | _BINARY_SUFFIXES)


def _whole_number(value: object, suffixes: dict[str, int]) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        raise ValueError(f"this could be {text[:-4]} or {text.replace('.', '')}, so write it without the point")
    if re.fullmatch(r"[1-9]\d{0,2}([,\s]\d{3})+", text):
        text = re.sub(r"\D", "", text)
    scale = suffixes.get(text[-1:], 1)
    try:
        number = Decimal(text if scale == 1 else text[:-1])
        if abs(number) <= LARGEST_COUNT / scale and (number * scale) % 1 == 0:
            return int(number * scale)
    except InvalidOperation, ArithmeticError:
        pass
    raise ValueError("expected a whole number up to 1e15, such as 4096, 500M or 2e9")


def parse_share(value: object) -> object:
    """Read `5%` as 0.05."""
    if isinstance(value, str) and value.strip().endswith("%"):
        return float(value.strip()[:-1]) / 100
    return value


def count_in_words(count: int) -> str:
    suffix, scale = next(((s, scale) for s, scale in reversed(_SUFFIXES.items()) if count >= scale * 0.9995), ("", 1))
    return f"{count / scale:.3g}{suffix if suffix == 'k' else suffix.upper()}"


def bytes_in_words(size: int) -> str:
    unit, scale = next(pair for pair in (("GiB", GIB), ("MiB", 2**20), ("KiB", 0)) if size >= pair[1])
    return f"{size / (scale or 1024):,.1f} {unit}"
