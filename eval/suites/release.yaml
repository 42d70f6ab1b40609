# Everything in full, out to the context that the conversion was made for.
tasks: perplexity, kl, long_perplexity, recall, chat, mmlu, gsm8k, humaneval
windows: 200
