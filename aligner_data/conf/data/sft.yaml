defaults:
  - aligner_data_schema
  - _self_

task: sft
train: builtin:sft
validation: 0.1
tokenizer: builtin
global_batch_size: 16
micro_batch_size: 2
