# What sft.yaml, dpo.yaml and ppo.yaml share. The first entry is the typed schema, with every default.
defaults:
  - aligner_data_command
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# The commands log to standard error, and only `train` writes files, in trainer.output_dir.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${aligner_data.sweep_dir:}
    subdir: .
  callbacks:
    hide_secrets:
      _target_: aligner_data.cli.overrides.HideSecrets
