# A real MHA model through all three stages on a laptop's CPU, with no data set and no login.
# It takes about 4 minutes on 2 cores.
model: EleutherAI/pythia-70m
convert:
  cache: 50%
  method: fit
  effort: quick
train:
  data: self
  tokens: 6k
  seq_len: 256
eval:
  tasks: perplexity,recall
  text: self
  windows: 8
  recall_lengths: 256
