defaults:
  - common
  - data: dpo
  - _self_

model:
  name: tiny

trainer:
  output_dir: outputs/dpo
