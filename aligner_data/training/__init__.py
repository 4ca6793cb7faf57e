"""The reference loops for SFT, DPO and PPO. They use only the package's public names, as your own loop would."""
