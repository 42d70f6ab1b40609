# Learned positions, and an output with its own modelling file.
# Estimated: minutes on a CPU.
model: openai-community/gpt2
convert: {groups: 4, calibration: "allenai/c4:en", effort: quick}
train: {data: "allenai/c4:en", tokens: 16k}
eval: {tasks: [perplexity, kl], windows: 8}
