# SmolLM2-1.7B at half of its cache, beside rounded caches. docs/results.md has this shape's figures.
# Estimated: up to 90 minutes on a CPU with bfloat16 instructions, and hours more to score unless you lower --limit.
model: HuggingFaceTB/SmolLM2-1.7B
convert: {cache: 50%, calibration: "allenai/c4:en"}
train: {data: "allenai/c4:en", tokens: 32k}
eval:
  tasks: perplexity,kl,recall,solutions,mmlu
  windows: 4
  limit: 500
  recall_lengths: 1k,4k
  round_first: fp8,q8_0,q4_0
  round_others: fp8
