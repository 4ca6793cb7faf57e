"""A TRL script with one line more: `python sft_trainer.py FILE [MODEL]`. Run it again to resume.

FILE holds conversations as JSON lines. Afterwards, `aligner-data show run=sft-run step=3` prints a step's samples.
"""

import sys
from pathlib import Path

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from aligner_data.huggingface import with_data_module

SFTTrainer = with_data_module(SFTTrainer)

if len(sys.argv) < 2:
    sys.exit(__doc__)
model = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
rows = Dataset.from_json(sys.argv[1]).train_test_split(test_size=8, shuffle=False)
gpu = torch.cuda.is_available()
args = SFTConfig(
    "sft-run",
    max_steps=4,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    max_length=512,
    assistant_only_loss=True,  # plain TRL needs a template that marks the replies
    logging_steps=1,
    eval_strategy="epoch",
    use_cpu=not gpu,
    bf16=gpu,
)
trainer = SFTTrainer(model=model, args=args, train_dataset=rows["train"], eval_dataset=rows["test"])
trainer.train(resume_from_checkpoint=any(Path("sft-run").glob("checkpoint-*")))
trainer.save_model("sft-run/model")
