# The GQA paper's family, uptrained and scored by span corruption.
# Measured with release 0.1.0: 3 minutes on one core, with local text.
model: google-t5/t5-small
convert: {groups: 2, calibration: "allenai/c4:en", effort: quick}
train: {data: "allenai/c4:en", tokens: 40k}
eval: {tasks: [perplexity, kl], windows: 16}
