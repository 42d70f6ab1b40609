# Learned positions, and an output with its own modelling file. Its figures are in docs/results.md.
# Measured: 5 minutes on one core, with local text.
model: openai-community/gpt2
convert: {groups: 4, calibration: "allenai/c4:en", effort: quick}
train: {data: "allenai/c4:en", tokens: 16k}
eval: {tasks: [perplexity, kl], windows: 8}
