"""Small made-up data sets, named builtin:sft, builtin:dpo and builtin:ppo in a config."""
