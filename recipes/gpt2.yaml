# Learned positions, and an output with its own modelling file.
# Measured with release 0.1.0: 5 minutes on one core, with local text.
model: openai-community/gpt2
convert: {groups: 4, calibration: "allenai/c4:en", effort: quick}
train: {data: "allenai/c4:en", tokens: 16k}
eval: {tasks: [perplexity, kl], windows: 8}
