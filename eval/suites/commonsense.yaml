# Tasks on which models too small for MMLU still score above chance. Their sets come from the hub.
tasks: perplexity, kl, arc_easy, hellaswag, piqa, winogrande
