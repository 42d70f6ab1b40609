# SmolLM2-1.7B without a GPU.
# Estimated: an hour or two on a CPU.
model: HuggingFaceTB/SmolLM2-1.7B
convert: {groups: 8, widen: 2, calibration: "allenai/c4:en"}
train: {data: "allenai/c4:en", tokens: 12k, weights: attention}
eval: {limit: 8, answer_tokens: 256, recall_lengths: 256}
bench: {batches: 1, contexts: 8k}
