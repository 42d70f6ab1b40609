"""The training loop: resume, then step, validate and save until the budget is spent."""

import math
import signal
from collections.abc import Callable
from pathlib import Path

from uptrain.engine.state import Saves
from uptrain.engine.trainer import Trainer
from uptrain.errors import Terminated, TextUnavailable, UserError
from uptrain.report.metrics import Metrics, append_metrics, read_metrics, rewind_metrics
from uptrain.runtime.launch import gathered, noting_signals
from uptrain.runtime.progress import log, progress_bar

_MOST_STEPS_SKIPPED_IN_A_ROW = 3


class Diverged(UserError):
    """The model was sound before the first step."""


class Loop:
    def __init__(
        self,
        trainer: Trainer,
        work: Path,
        track: Callable[[Metrics], None],
        title: str = "Training",
        has_text: Callable[[int], bool] = lambda done: True,
    ) -> None:
        """`has_text` says whether the next step's text has arrived, or raises `TextUnavailable`."""
        self.title, self.has_text = title, has_text
        self.trainer, self.work, self.track = trainer, work, track
        self.schedule, self.method, self.launch = trainer.schedule, trainer.method, trainer.launch
        self.saves = Saves(work, self.launch)
        self.skipped = self.saved = 0

    def run(self) -> None:
        schedule = self.schedule
        done = self.saved = self.saves.restore(self.trainer.state)
        if self.launch.is_main:
            rewind_metrics(self.work, done)
        reached = self.launch.from_main((read_metrics(self.work) or [{}])[-1]) if done else self._start()
        if self.is_close_enough(reached):
            return
        with (
            noting_signals() as signals,
            progress_bar(self.title, schedule.tokens, "tokens", done * schedule.batch_tokens) as bar,
        ):
            for step in range(done + 1, schedule.steps + 1):
                self._wait_for_text(step - 1, signals)
                metrics = self._step(step)
                bar.set_postfix(loss=metrics.get("loss"), refresh=False)
                bar.update(schedule.batch_tokens)
                is_last = self.is_close_enough(metrics) or step == schedule.steps
                # The processes get the signal at different moments, and have to stop at the same step.
                stopping = self.launch.anywhere(bool(signals))
                # The last is saved too, so that a failure to write the result loses nothing.
                if stopping or is_last or (step % self.method.save_every == 0 and not self.skipped):
                    self._save(step)
                self.track(metrics)  # After the save, since the signal may have ended W&B's own process.
                if stopping:
                    raise _stopped(signals, step)
                if is_last:
                    break

    def _wait_for_text(self, done: int, signals: list[int]) -> None:
        """Neither an outage nor a signal that comes during one may cost the steps that are done."""
        while True:
            try:
                if self.has_text(done):
                    return
            except TextUnavailable as error:
                self._save(done)
                raise UserError(f"{error} {_resumes_from(done)}") from error
            if self.launch.anywhere(bool(signals)):
                self._save(done)
                raise _stopped(signals, done)

    def _start(self) -> Metrics:
        metrics = self._recorded(0, self._validate(0))
        self.track(metrics)
        return metrics

    def _step(self, step: int) -> Metrics:
        metrics = self.trainer.step(step - 1)
        self.skipped = self.skipped + 1 if "skipped" in metrics else 0
        if self.skipped >= _MOST_STEPS_SKIPPED_IN_A_ROW:
            raise _diverged("loss", step)
        if self.skipped:
            log.warning("Step %d was skipped, because its loss or gradient is not finite.", step)
        metrics |= self._validate(step) if self.schedule.validates_after(step) else {}
        guard, lost = self.trainer.first_tokens, metrics.get("lost_first_tokens")
        if step == self.schedule.steps and lost and guard and not guard.are_mostly_lost:
            log.info("Mending %d first tokens that don't become the attention sink.", lost)
            self.trainer.mend_first_tokens()
            metrics |= self._validate(step)
        return self._recorded(step, metrics)

    def _validate(self, step: int) -> Metrics:
        metrics = self.trainer.validate(step)
        if not all(map(math.isfinite, metrics.values())):
            raise _diverged("held-out loss", step)
        kl = f", KL from the source {metrics['held_out_kl']:.3f}" if "held_out_kl" in metrics else ""
        log.info("Step %d: held-out perplexity %s%s", step, f"{metrics['held_out_perplexity']:,.1f}", kl)
        return metrics

    def _recorded(self, step: int, metrics: Metrics) -> Metrics:
        metrics = {"step": step, "tokens": step * self.schedule.batch_tokens} | metrics
        if self.launch.is_main:
            append_metrics(self.work, metrics)
        return metrics

    def is_close_enough(self, metrics: Metrics) -> bool:
        is_close = metrics.get("held_out_kl", math.inf) <= (self.method.target_kl or -math.inf)
        return is_close and not metrics.get("lost_first_tokens")

    def _save(self, step: int) -> None:
        if step == self.saved:
            return
        optimizer = self.trainer.optimizer
        # A finite gradient can still give a step that overflows, which only the next loss would show.
        if not all(gathered(weight.detach().sum()).isfinite() for weight in optimizer.weights.values()):
            raise _diverged("update", step)
        self.saves.save(step, self.trainer.state(step))
        self.saved = step
        if self.launch.is_main:
            self.trainer.corpus.discard_before(self.saves.oldest())


def _stopped(signals: list[int], step: int) -> BaseException:
    return KeyboardInterrupt() if signal.SIGINT in signals else Terminated(f"Stopped by SIGTERM. {_resumes_from(step)}")


def _resumes_from(step: int) -> str:
    return f"Step {step} is saved, and the same command resumes from it."


def _diverged(what: str, step: int) -> UserError:
    if step == 0:
        return UserError("The held-out loss is not finite before any training, so the model's weights are damaged.")
    return Diverged(
        f"The {what} is not finite at step {step}, so the run has diverged. Nothing of that was saved. "
        "Start again with a lower --learning-rate and another --out."
    )
