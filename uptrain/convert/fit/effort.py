"""What each setting of --effort spends."""

from dataclasses import dataclass, replace

from uptrain.settings import Effort


@dataclass(frozen=True)
class Plan:
    window: int
    """In tokens. The rest count windows."""
    held_out: int
    calibration: int
    steps: int
    windows_per_step: int = 1
    long: int = 0
    """The tokens of one more sequence for the calibration, which has no jumps."""

    @property
    def windows(self) -> int:
        return self.calibration + self.steps * self.windows_per_step


# Set by the time that they take on a CPU. Each 18 windows of calibration have every drill.
PLANS: dict[Effort, Plan] = {
    "quick": Plan(window=256, held_out=2, calibration=18, steps=40),
    "default": Plan(window=512, held_out=3, calibration=36, steps=128),
    "thorough": Plan(window=2048, held_out=2, calibration=108, steps=512, windows_per_step=4),
}
_DEFAULT_FOR_LARGE_MODELS_ON_CPU = Plan(window=512, held_out=2, calibration=36, steps=24)
_LARGE_MODEL = 500_000_000
_WINDOWS_IN_A_LONG_TEXT = {"cpu": 8, "cuda": 64}


def plan_for(effort: Effort, parameters: int, device: str, context: int | None = None) -> Plan:
    """A CPU runs a billion parameters at tens of tokens a second, so the full default would take many hours."""
    is_slow = effort == "default" and device == "cpu" and parameters > _LARGE_MODEL
    plan = _DEFAULT_FOR_LARGE_MODELS_ON_CPU if is_slow else PLANS[effort]
    longest = _WINDOWS_IN_A_LONG_TEXT[device] * plan.window
    return replace(plan, long=min(context, longest)) if context else plan
