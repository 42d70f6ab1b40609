# A fit, then distillation on 1B tokens.
# Estimated, never run: 38 H100-hours at 40% MFU, for the training alone.
model: Qwen/Qwen1.5-7B
convert:
  groups: 8
  method: fit
  calibration: self
train:
  tokens: 1B
  data:
    HuggingFaceFW/fineweb-edu: 50%
    HuggingFaceFW/fineweb-2:cmn_Hani: 30%
    codeparrot/codeparrot-clean: 12%
    HuggingFaceTB/finemath:finemath-3plus: 8%
eval:
  suite: release
