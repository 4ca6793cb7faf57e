"""Teaches a small vision model to name shapes that this script draws: `python images_sft.py [MODEL]`.

It takes a few minutes on a CPU. After a stop, run it again to resume.
Your own rows go in the same way, as a file or as a list.
"""

import itertools
import json
import sys
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from trl import SFTConfig, SFTTrainer

from aligner_data.huggingface import with_data_module

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolVLM-256M-Instruct"

folder, rows = Path("shapes"), []
folder.mkdir(exist_ok=True)
for colour, shape in itertools.product(["red", "green", "blue", "orange"], ["ellipse", "rectangle"]):
    picture = Image.new("RGB", (320, 240), "white")
    getattr(ImageDraw.Draw(picture), shape)((60, 50, 260, 190), fill=colour)
    picture.save(folder / f"{colour}-{shape}.png")
    rows.append({"prompt": "Label this.", "completion": f"{shape}: {colour}", "image": f"{colour}-{shape}.png"})
(folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

data = {
    "train": folder / "rows.jsonl",  # the images' paths start at this file's folder
    "processor_kwargs": {"do_image_splitting": False},  # 64 tokens an image, where its 13 tiles would take 832
    "global_batch_size": 2,
    "micro_batch_size": 2,
}
gpu = torch.cuda.is_available()
args = SFTConfig("images-run", max_steps=4, save_steps=2, learning_rate=5e-5, logging_steps=1, bf16=gpu)
trainer = with_data_module(SFTTrainer)(model=model, args=args, data=data)
trainer.train(resume_from_checkpoint=any(Path("images-run").glob("checkpoint-*")))
trainer.save_model("images-run/model")
