"""Turn a token budget into steps, batches and learning rates."""

import math
from dataclasses import dataclass

from uptrain.errors import UserError
from uptrain.settings import TrainSettings
from uptrain.settings.training import LONGEST_DEFAULT_SEQUENCE, STEPS_PER_LONG_STEP

# These follow common practice, and have not been tuned.
_WARM_UP_SHARE = 0.1
_SMALLEST_DEFAULT_BATCH, _LARGEST_DEFAULT_BATCH = 512, 2**22
# A batch grows to hold a chat or to outgrow a sliding window, but not until a small budget has fewer steps than this.
_FEWEST_STEPS_IF_GROWN = 16
_USUAL_VALIDATIONS = 50
_FEWEST_TOKENS_UNVALIDATED, _MOST_TOKENS_UNVALIDATED = 2**14, 2**22


@dataclass(frozen=True)
class Schedule:
    seq_len: int
    sequences_per_step: int
    steps: int
    joined: int | None = None
    """In every few steps, so many sequences at a time are joined into a long one."""

    @classmethod
    def of(cls, settings: TrainSettings, context: int, whole: int = 0) -> Schedule:
        """`whole` is a length that a sequence should hold, such as a chat's.

        No default depends on the processes, so that a run can resume on any number of them.
        """
        # Small budgets need many small steps; large ones need batches that fill many GPUs.
        usual_batch = min(
            _LARGEST_DEFAULT_BATCH, max(_SMALLEST_DEFAULT_BATCH, 2 ** int(math.log2(4 * math.sqrt(settings.budget))))
        )
        batch = settings.batch_tokens or usual_batch
        # Adapters go on from a fit, on windows as long as its own.
        shortest = 512 if settings.weights == "adapters" and not settings.batch_tokens else 256
        for_prose = min(batch, max(shortest, min(512, batch // 4), batch // 8))
        room = settings.batch_tokens or max(batch, settings.budget // _FEWEST_STEPS_IF_GROWN)
        for_whole = min(2 ** (whole - 1).bit_length(), 2 ** int(math.log2(room))) if whole else 0
        seq_len = settings.seq_len or min(context, LONGEST_DEFAULT_SEQUENCE, max(for_prose, for_whole))
        if seq_len > context:
            raise UserError(f"--seq-len {seq_len} is more than the model's context of {context} tokens.")
        if settings.seq_len and settings.batch_tokens and settings.batch_tokens % seq_len:
            raise UserError(f"--batch-tokens {batch} must be a multiple of --seq-len {seq_len}.")
        sequences = max(1, batch // seq_len)
        if settings.budget < sequences * seq_len:
            raise UserError(
                f"The budget of {settings.budget:,} tokens is less than one step of {sequences * seq_len:,}. "
                "Raise it, or lower --batch-tokens and --seq-len."
            )
        return cls(seq_len, sequences, settings.budget // (sequences * seq_len))

    @property
    def batch_tokens(self) -> int:
        return self.seq_len * self.sequences_per_step

    @property
    def tokens(self) -> int:
        return self.steps * self.batch_tokens

    def sequences(self, step: int) -> range:
        return range(step * self.sequences_per_step, (step + 1) * self.sequences_per_step)

    def is_long(self, step: int) -> bool:
        """The first step is, so that a lack of memory shows at once."""
        return bool(self.joined) and step % STEPS_PER_LONG_STEP == 0

    def micro_batches(self, step: int, rank: int, processes: int, tokens: int) -> list[range]:
        """One process's share of a step. All get the same number, some perhaps empty, since each is an exchange."""
        if self.joined and self.is_long(step):
            starts = range(0, self.sequences_per_step, self.joined * processes)
            return [self.sequences(step)[start + rank * self.joined :][: self.joined] for start in starts]
        most = math.ceil(self.sequences_per_step / processes)
        count = math.ceil(most / max(1, tokens // self.seq_len))
        mine = self.sequences(step)[rank::processes]
        return [mine[part::count] for part in range(count)]

    def most_sequences(self, processes: int, tokens: int) -> int:
        """In one micro-batch, of a long step or another."""
        return max(len(self.micro_batches(step, 0, processes, tokens)[0]) for step in (0, 1))

    def validates_after(self, step: int) -> bool:
        """Often enough to draw a curve and to stop near --target-kl, and never for much of the time."""
        tokens = min(_MOST_TOKENS_UNVALIDATED, max(_FEWEST_TOKENS_UNVALIDATED, self.tokens // _USUAL_VALIDATIONS))
        return step == self.steps or step % math.ceil(tokens / self.batch_tokens) == 0

    def share_of_peak(self, step: int) -> float:
        """A linear warm-up, then a linear decay. Accelerate's own scheduler would step once per process."""
        warm_up = max(1, round(_WARM_UP_SHARE * self.steps))
        return min((step + 1) / warm_up, (self.steps - step) / (self.steps - warm_up + 1))
