# Ainslie et al. 2023: mean pooling, then 5% of pre-training (100B tokens) on the usual loss.
# Estimated, never run: 2,600 H100-hours at 40% MFU.
model: meta-llama/Llama-2-7b-hf
convert:
  groups: 8
train:
  loss: ce
  pretrain_tokens: 2T
  fraction: 5%
  data:
    HuggingFaceFW/fineweb-edu: 80%
    codeparrot/codeparrot-clean: 12%
    HuggingFaceTB/finemath:finemath-3plus: 8%
eval:
  suite: release
