# pythia-160m at a third of its cache.
# Measured with release 0.1.0, with local text, on one core: 31 minutes to convert and uptrain, and 40 to score.
model: EleutherAI/pythia-160m
convert: {groups: 4, widen: 2, calibration: "allenai/c4:en"}
train: {data: "allenai/c4:en", tokens: 100k}
eval: {limit: 40, answer_tokens: 256, recall_lengths: [256, 1024]}
bench: {batches: 8, contexts: 2k}
