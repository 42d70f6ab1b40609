"""Completions from a running OpenAI-compatible server, with the time at which each piece of them arrived."""

import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import httpx2
from pydantic import BaseModel, Field, ValidationError

from uptrain.errors import UserError, one_line
from uptrain.settings.bench import KEY_VARIABLE

# Nearly every vocabulary has ASCII characters here. Answers are held to them too, since a damaged model writes bytes
# that are not text, and llama.cpp then fails the request.
_PLAIN_TOKENS = range(40, 90)
_SECONDS_TO_ANSWER = 20
# A request may wait for a whole batch of long prompts on a CPU.
_SECONDS_FOR_A_TOKEN = 3600


class _Limits(BaseModel):
    n_ctx: int | None = None


class _Model(BaseModel):
    id: str
    max_model_len: int | None = None
    """As vLLM and SGLang give it. llama.cpp has `meta`."""
    meta: _Limits | None = None


class _Listing(BaseModel):
    data: list[_Model] = Field(min_length=1)


class _Choice(BaseModel):
    text: str | None = None
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int


class _Piece(BaseModel):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


class NoRoomError(UserError):
    """The server says that its context or its cache is too small."""


@dataclass(frozen=True)
class Completion:
    sent: float
    arrivals: list[float]
    """Of the pieces of text, each of which may hold several tokens."""
    tokens: int


class Client:
    def __init__(self, name: str) -> None:
        """`name` is the server's address, and then `#MODEL` if it serves several."""
        address, _, wanted = name.partition("#")
        self.name, self._root = name, address.rstrip("/").removesuffix("/v1") + "/v1"
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} has characters that can't be sent as a key.")
        self._http = httpx2.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            # llama.cpp closes a connection after a stream, without saying so.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        )
        listed = self._listed(wanted)
        self.model, self.context = listed.id, listed.max_model_len or (listed.meta and listed.meta.n_ctx) or None

    def complete(self, prompt_tokens: int, new_tokens: int) -> Completion:
        """Each prompt is new, in every run too, so that the server can't take it from its cache of prefixes."""
        request = {
            "model": self.model,
            "prompt": random.SystemRandom().choices(_PLAIN_TOKENS, k=prompt_tokens),
            "max_tokens": new_tokens,
            "temperature": 0,
            "logit_bias": dict.fromkeys(map(str, _PLAIN_TOKENS), 100),
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        asked = f"{prompt_tokens:,} tokens of prompt and {new_tokens:,} new ones"
        arrivals, usage, sent = [], None, time.perf_counter()
        with self._response("POST", "completions", asked, _SECONDS_FOR_A_TOKEN, request) as response:
            for line in response.iter_lines():
                arrived = time.perf_counter()
                field, _, content = line.partition(":")
                if field not in ("data", "error") or content.strip() == "[DONE]":
                    continue
                piece = _Piece.model_validate_json(content)
                if piece.error or field == "error":
                    raise self._refusal(asked, content)
                usage = piece.usage or usage
                arrivals += [arrived for choice in piece.choices if choice.text or not choice.finish_reason]
        if not usage:
            raise UserError(f"{self.name} ended its answer without a count of its tokens. See the server's log.")
        if usage.prompt_tokens < prompt_tokens:
            raise UserError(
                f"{self.name} cut a prompt of {prompt_tokens:,} tokens to {usage.prompt_tokens:,}. "
                "Give shorter --contexts, or start it with a longer context."
            )
        if usage.completion_tokens < new_tokens:
            raise UserError(
                f"{self.name} stopped after {usage.completion_tokens:,} of {new_tokens:,} tokens. "
                "It must have room for --contexts, and honour ignore_eos, as vLLM, SGLang and llama.cpp do."
            )
        if len(arrivals) < 2:
            raise UserError(f"{self.name} sent its answer all at once. bench needs a stream to time decoding.")
        return Completion(sent, arrivals, usage.completion_tokens)

    def _listed(self, wanted: str) -> _Model:
        with self._response("GET", "models", "the list of its models", _SECONDS_TO_ANSWER) as response:
            models = _Listing.model_validate_json(response.read()).data
        matches = [model for model in models if wanted in ("", model.id)]
        if len(matches) != 1:
            names = self._quoted(", ".join(model.id for model in models))
            raise UserError(f"{self._root} serves {names}. Choose one, as {self._root}#NAME.")
        return matches[0]

    @contextmanager
    def _response(
        self, method: str, path: str, asked: str, patience: float, body: object = None
    ) -> Iterator[httpx2.Response]:
        timeout = httpx2.Timeout(patience, connect=_SECONDS_TO_ANSWER)
        try:
            with self._http.stream(method, f"{self._root}/{path}", json=body, timeout=timeout) as response:
                if response.status_code in (401, 403):
                    problem = "refused the API key" if self._key else "needs an API key"
                    raise UserError(f"{self.name} {problem}. Put its key in the variable {KEY_VARIABLE}.")
                if not response.is_success:
                    reply = response.read().decode(errors="replace")
                    raise self._refusal(asked, f"{response.status_code} {response.reason_phrase} {reply}")
                yield response
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.InvalidURL, httpx2.UnsupportedProtocol) as error:
            raise UserError(f"Can't reach {self.name}: {self._quoted(error)}. Is a server running there?") from None
        except httpx2.HTTPError as error:
            raise UserError(f"{self.name} stopped answering: {self._quoted(error)}. See the server's log.") from None
        except ValidationError:
            raise UserError(f"{self._root}/{path} doesn't answer as an OpenAI-compatible server does.") from None

    def _refusal(self, asked: str, reply: str) -> UserError:
        problem = f"{self.name} refused a request for {asked}: {self._quoted(reply)}."
        if any(word in reply.lower() for word in ("context", "too long")):
            return NoRoomError(f"{problem} Give shorter --contexts, or start it with a longer context.")
        return UserError(problem)

    def _quoted(self, said: object) -> str:
        """A server's words, without the key or anything that a terminal would obey."""
        text = str(said).replace(self._key, "KEY") if self._key else str(said)
        return "".join(filter(str.isprintable, one_line(Exception(text or repr(said))))).rstrip(".")
