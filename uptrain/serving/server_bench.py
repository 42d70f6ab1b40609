"""`uptrain bench` for running servers: their prefill and decode speed, as a client sees it."""

import statistics
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from multiprocessing.pool import ThreadPool

from pydantic import BaseModel

from uptrain.errors import UserError
from uptrain.runtime.progress import log, progress_bar
from uptrain.runtime.tables import text_table
from uptrain.serving.client import Client, Completion, NoRoomError
from uptrain.settings import BenchSettings

_ROUNDS = 3
# A case that has taken each server this long is steady enough without another round.
_ENOUGH_SECONDS = 10
_NEW_TOKENS = 32
# Servers read about twice this many prompt tokens in a step, while the requests that came first are already decoding.
_PROMPT_TOKENS_A_STEP = 1024
_LEAST_SHARE_TOGETHER = 0.25
# llama.cpp and SGLang stop this short of their context.
_SPARE_TOKENS = 2


class Served(BaseModel):
    server: str
    batch: int
    context: int
    prefill_tokens_per_second: float | None
    """Only if the server answered the whole batch."""
    decode_tokens_per_second: float | None
    """Only if the server decoded the whole batch together."""
    requests_at_once: int


class ServerBench(BaseModel):
    format_version: int = 1
    models: dict[str, str]
    """By server, the name that it gives its model."""
    served: list[Served]

    def __str__(self) -> str:
        firsts = {(row.batch, row.context): row for row in reversed(self.served)}
        rows = [
            [
                *(row.server, f"{row.batch:,}", f"{row.context:,}"),
                *_beside(row.prefill_tokens_per_second, first.prefill_tokens_per_second),
                *_beside(row.decode_tokens_per_second, first.decode_tokens_per_second),
            ]
            for row in self.served
            for first in [firsts[row.batch, row.context]]
        ]
        header = ["Server", "Batch", "Context", "Prefill tokens/s", "Speed-up", "Decode tokens/s", "Speed-up"]
        notes = [f"{server} serves {model!r}." for server, model in self.models.items()]
        notes += [
            f"{row.server} did not keep {row.batch:,} requests decoding together at context {row.context:,}, "
            f"and had at most {row.requests_at_once:,} at once. Its cache or its number of slots may be too small."
            for row in self.served
            if row.prefill_tokens_per_second and row.decode_tokens_per_second is None
        ]
        notes += [
            f"{row.server} had no room for {row.batch:,} requests at context {row.context:,}. Give it a larger cache."
            for row in self.served
            if row.prefill_tokens_per_second is None
        ]
        return "\n\n".join([text_table(header, rows), "\n".join(notes)])


def _beside(speed: float | None, first: float | None) -> tuple[str, str]:
    return f"{speed:,.1f}" if speed else "-", f"{speed / first:.2f}x" if speed and first else "-"


def bench_servers(settings: BenchSettings) -> ServerBench:
    clients = [Client(name) for name in settings.servers]
    contexts = settings.contexts_within([client.context for client in clients])
    for client in clients:
        if client.context and contexts[-1] > client.context:
            raise UserError(f"--contexts {contexts[-1]} is more than the {client.context} that {client.name} takes.")
    log.info("Warming up.")
    for client in clients:  # At the longest context, so that a refusal comes before any long work.
        client.complete(*_lengths(1, contexts[-1]))
    result = ServerBench(models={client.name: client.model for client in clients}, served=[])
    grid = [(batch, context) for batch in sorted(set(settings.batches)) for context in contexts]
    with progress_bar("Timing servers", len(grid), "cases") as bar:
        for batch, context in grid:
            result.served += _in_turns(clients, batch, context)
            bar.update()
    return result


def _lengths(batch: int, context: int) -> tuple[int, int]:
    """Of the prompt and the answer. The first request has to be still decoding when the last one starts to."""
    new = min(context // 2, _NEW_TOKENS + (batch - 1) * context // _PROMPT_TOKENS_A_STEP)
    return context - new - _SPARE_TOKENS, new


def _in_turns(clients: list[Client], batch: int, context: int) -> list[Served]:
    """One server at a time, since they may share a machine."""
    prompt, new = _lengths(batch, context)
    rounds: list[list[list[Completion]]] = []
    enough = time.perf_counter() + _ENOUGH_SECONDS * len(clients)
    while len(rounds) < _ROUNDS and time.perf_counter() < enough:
        rounds.append([_together(client, batch, prompt, new) for client in clients])
    return [
        Served(
            server=client.name,
            batch=batch,
            context=context,
            prefill_tokens_per_second=_median(prefill_speed(run, prompt) for run in runs),
            decode_tokens_per_second=_median(map(decode_speed, runs)),
            requests_at_once=max(map(most_at_once, runs), default=0),
        )
        for client, tries in zip(clients, zip(*rounds, strict=True), strict=True)
        for runs in [[run for run in tries if len(run) == batch]]
    ]


def _median(speeds: Iterable[float | None]) -> float | None:
    return statistics.median(known) if (known := list(filter(None, speeds))) else None


def _together(client: Client, batch: int, prompt: int, new: int) -> list[Completion]:
    """The answers that came. llama.cpp fails requests when they outgrow a cache that its slots share."""

    def answered(_: int) -> Completion | None:
        with suppress(NoRoomError):
            return client.complete(prompt, new)
        return None

    # Unlike concurrent.futures, this pool doesn't wait for the other requests after a failure or Ctrl-C.
    with ThreadPool(batch) as pool:
        return list(filter(None, pool.imap_unordered(answered, range(batch))))


def prefill_speed(run: Sequence[Completion], prompt_tokens: int) -> float:
    """Until every request has its first token."""
    return len(run) * prompt_tokens / (max(each.arrivals[0] for each in run) - min(each.sent for each in run))


def decode_speed(run: Sequence[Completion]) -> float | None:
    """Over the time in which every request is decoding, so that no prefill is in it, if there is such a time."""
    start, end = max(each.arrivals[0] for each in run), min(each.arrivals[-1] for each in run)
    speed = 0.0
    for completion in run:
        times = [arrival for arrival in completion.arrivals if start <= arrival <= end]
        if len(times) < max(2, _LEAST_SHARE_TOGETHER * len(completion.arrivals)):
            return None
        speed += completion.tokens / len(completion.arrivals) * (len(times) - 1) / (times[-1] - times[0])
    return speed


def most_at_once(run: Sequence[Completion]) -> int:
    return max(sum(other.arrivals[0] <= each.arrivals[0] < other.arrivals[-1] for other in run) for each in run)
