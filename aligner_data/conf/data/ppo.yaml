defaults:
  - aligner_data_schema
  - _self_

task: ppo
train: builtin:ppo
validation: 0.1
tokenizer: builtin
global_batch_size: 16
micro_batch_size: 4
max_new_tokens: 8
samples_per_prompt: 4
