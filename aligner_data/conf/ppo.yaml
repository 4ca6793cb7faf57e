defaults:
  - common
  - data: ppo
  - _self_

model:
  name: tiny

trainer:
  output_dir: outputs/ppo
