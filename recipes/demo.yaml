# A real MHA model through all three stages on a laptop's CPU, with no data set and no login.
# It takes several minutes on 2 cores.
model: EleutherAI/pythia-70m
convert:
  groups: 1
  method: fit
  effort: quick
train:
  data: self
  tokens: 40k
eval:
  tasks: perplexity
  text: self
  windows: 8
