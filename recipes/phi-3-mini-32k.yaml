# Phi-3-mini for texts of 32k tokens, where it keeps 51% of its cache: a fit, then distillation on 100M tokens.
# Estimated, never run: 4.3 H100-hours at 40% MFU, for the training alone.
model: microsoft/Phi-3-mini-128k-instruct
convert:
  window: 512
  windowed_layers: 16
  context: 32k
  calibration: self
train:
  tokens: 100M
  data:
    HuggingFaceFW/fineweb-edu: 80%
    codeparrot/codeparrot-clean: 12%
    HuggingFaceTB/finemath:finemath-3plus: 8%
eval:
  suite: release
