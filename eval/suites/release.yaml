# Everything in full, with retrieval at the lengths that a smaller cache is wanted for.
tasks: perplexity, kl, recall, mmlu, gsm8k, humaneval
windows: 200
recall_lengths: 1024, 4096, 16384
