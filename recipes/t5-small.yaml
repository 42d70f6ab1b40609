# The GQA paper's family, uptrained and scored by span corruption.
# Estimated: minutes on a CPU.
model: google-t5/t5-small
convert: {groups: 2, calibration: "allenai/c4:en", effort: quick}
train: {data: "allenai/c4:en", tokens: 40k}
eval: {tasks: [perplexity, kl], windows: 16}
