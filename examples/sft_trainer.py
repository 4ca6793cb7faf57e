"""Fine-tunes a chat model on your own file: `python sft_trainer.py FILE [MODEL]`. Run it again to resume."""

import sys
from pathlib import Path

import torch
from trl import SFTConfig, SFTTrainer

from aligner_data.huggingface import with_data_module

if len(sys.argv) < 2:
    sys.exit(__doc__)
model = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
data = {
    "train": sys.argv[1],
    "validation": 8,  # rows to hold out
    "tokenizer": model,
    "max_length": 512,
    "global_batch_size": 4,
    "micro_batch_size": 2,
}
gpu = torch.cuda.is_available()
args = SFTConfig("sft-run", max_steps=4, logging_steps=1, eval_strategy="epoch", use_cpu=not gpu, bf16=gpu)
trainer = with_data_module(SFTTrainer)(model=model, args=args, data=data)
trainer.train(resume_from_checkpoint=any(Path("sft-run").glob("checkpoint-*")))
trainer.save_model("sft-run/model")
