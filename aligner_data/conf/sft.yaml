defaults:
  - common
  - data: sft
  - _self_

model:
  name: tiny

trainer:
  output_dir: outputs/sft
