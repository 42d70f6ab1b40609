# pythia-160m at half its cache.
# Estimated: an hour or two on a CPU.
model: EleutherAI/pythia-160m
convert: {groups: 6, widen: 2, calibration: "allenai/c4:en"}
train: {data: "allenai/c4:en", tokens: 100k}
eval: {limit: 40, answer_tokens: 256, recall_lengths: [256, 1024]}
bench: {batches: 8, contexts: 2k}
