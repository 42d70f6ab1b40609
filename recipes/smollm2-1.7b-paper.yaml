# Ainslie et al. 2023: mean pooling, then 5% of pre-training (550B tokens) on the usual loss.
# Estimated, never run: 3,800 H100-hours at 40% MFU.
model: HuggingFaceTB/SmolLM2-1.7B
convert:
  groups: 8
train:
  loss: ce
  pretrain_tokens: 11T
  fraction: 5%
  data:
    HuggingFaceFW/fineweb-edu: 80%
    codeparrot/codeparrot-clean: 12%
    HuggingFaceTB/finemath:finemath-3plus: 8%
eval:
  suite: release
