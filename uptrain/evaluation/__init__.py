"""Compare models on benchmarks, perplexity and KV size."""

from uptrain.evaluation.job import check_inputs, evaluate

__all__ = ["check_inputs", "evaluate"]
