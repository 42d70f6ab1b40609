"""What each setting of --effort spends."""

from dataclasses import dataclass, replace

from uptrain.settings import Effort


@dataclass(frozen=True)
class Plan:
    """Sizes are in batches. A batch is one window of text, and one gradient step."""

    window: int
    held_out: int
    analysis: int
    """For the closed form."""
    refit: int
    """For the output projection's regression."""
    curvature: int
    """For shaping the gradient steps."""
    block_steps: int
    model_steps: int
    first_block_steps: int = 0
    """In place of `block_steps` there, on batches with many openings."""
    first_tokens: int = 4096
    """How many are tried for whether they still become the attention sink."""
    analysis_without_steps: int = 0
    """In place of `analysis`, for a target that has only its closed form and so has time for more."""
    # The rest are always on in the product. scripts/ablate_fit.py turns them off in turn.
    regroup: bool = True
    openings: bool = True
    drills: bool = True

    def without_steps(self) -> "Plan":
        steps = dict.fromkeys(("refit", "curvature", "block_steps", "model_steps", "first_block_steps"), 0)
        return replace(self, analysis=self.analysis_without_steps or self.analysis, **steps)  # type: ignore[arg-type]

    @property
    def batches(self) -> int:
        return max(self.analysis, self.block_batches + self.model_steps)

    @property
    def block_batches(self) -> int:
        return max(self.refit, self.curvature, self.block_steps)


PLANS: dict[Effort, Plan] = {
    "quick": Plan(
        window=256,
        held_out=2,
        analysis=9,
        analysis_without_steps=18,
        refit=0,
        curvature=2,
        block_steps=8,
        model_steps=0,
        first_block_steps=32,
    ),
    "default": Plan(
        window=512,
        held_out=3,
        analysis=27,
        analysis_without_steps=54,
        refit=24,
        curvature=4,
        block_steps=12,
        model_steps=96,
        first_block_steps=48,
    ),
    "thorough": Plan(
        window=2048,
        held_out=2,
        analysis=36,
        analysis_without_steps=108,
        refit=128,
        curvature=4,
        block_steps=128,
        model_steps=512,
        first_block_steps=256,
        first_tokens=32_768,
    ),
}
_DEFAULT_FOR_LARGE_MODELS_ON_CPU = Plan(
    window=512,
    held_out=2,
    analysis=18,
    analysis_without_steps=36,
    refit=16,
    curvature=2,
    block_steps=6,
    model_steps=26,
    first_block_steps=48,
)
_LARGE_MODEL = 500_000_000


def plan_for(effort: Effort, parameters: int, device: str) -> Plan:
    """A CPU runs a billion parameters at tens of tokens a second, so the full default would take many hours."""
    if effort == "default" and device == "cpu" and parameters > _LARGE_MODEL:
        return _DEFAULT_FOR_LARGE_MODELS_ON_CPU
    return PLANS[effort]
