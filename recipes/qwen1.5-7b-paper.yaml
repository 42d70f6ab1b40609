# Ainslie et al. 2023: mean pooling, then 5% of pre-training (150B tokens) on the usual loss.
# Estimated, never run: 4,000 H100-hours at 40% MFU.
model: Qwen/Qwen1.5-7B
convert:
  groups: 8
train:
  loss: ce
  pretrain_tokens: 3T
  fraction: 5%
  data:
    HuggingFaceFW/fineweb-edu: 50%
    HuggingFaceFW/fineweb-2:cmn_Hani: 30%
    codeparrot/codeparrot-clean: 12%
    HuggingFaceTB/finemath:finemath-3plus: 8%
eval:
  suite: release
