# Shows a badly damaged model in minutes. The samples are too small to show a difference of a few points.
tasks: perplexity, kl, recall, mmlu
limit: 100
windows: 10
recall_lengths: 256, 1024
