defaults:
  - aligner_data_schema
  - _self_

task: dpo
train: builtin:dpo
validation: 0.1
tokenizer: builtin
global_batch_size: 16
micro_batch_size: 2
