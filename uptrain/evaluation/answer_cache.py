"""What a model has already answered, kept between runs."""

import hashlib
import json
import secrets
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

FORMAT_VERSION = 2


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class AnswerCache:
    """Each process appends to a file of its own, so that none needs a lock, even on a network file system."""

    def __init__(self, root: Path, *identity: object) -> None:
        """`identity` is everything but the question that an answer depends on."""
        self.folder = root / key_of(FORMAT_VERSION, *identity)
        # Answers can quote the user's own text.
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._file = self.folder / f"{secrets.token_hex(8)}.jsonl"

    @cached_property
    def known(self) -> dict[str, Any]:
        answers = {}
        for file in sorted(self.folder.glob("*.jsonl")):
            for line in file.read_bytes().splitlines():
                with suppress(ValueError):  # A line that a crash cut short is simply asked again.
                    key, answer = json.loads(line)
                    answers[key] = answer
        return answers

    def add(self, key: str, answer: object) -> None:
        if key not in self.known:
            self.known[key] = answer
            with self._file.open("a") as stream:
                stream.write(json.dumps([key, answer]) + "\n")
