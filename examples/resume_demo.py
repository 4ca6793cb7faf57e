"""Trains offline, stops, resumes, and shows that the run agrees with an unbroken one. `make demo` runs it."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from aligner_data.cli.main import main as aligner_data_command

STOP, END = 5, 12


def train(output_dir: Path, max_steps: int) -> None:
    """Run `aligner-data train`, in this process so that torch loads only once. Each call starts from the files."""
    sys.argv = ["aligner-data", "train", f"trainer.output_dir='{output_dir}'", f"trainer.max_steps={max_steps}"]
    print(f"\n$ {' '.join(sys.argv)}", flush=True)
    aligner_data_command()


def steps(output_dir: Path) -> list[dict[str, Any]]:
    """The lines of a run's steps.jsonl."""
    return [json.loads(line) for line in (output_dir / "steps.jsonl").read_text().splitlines()]


def weights(output_dir: Path) -> dict[str, torch.Tensor]:
    """The weights in a run's newest checkpoint."""
    return torch.load(max(output_dir.glob("checkpoints/step-*.pt")), weights_only=True)["model"]


def describe(step: dict[str, Any]) -> str:
    """A step's loss and its first rows."""
    return f"{step['loss']:.6f}  " + " ".join(f"{row:3}" for _, row in step["global_sample_ids"][:4]) + " ..."


def main() -> None:
    """Print the two runs side by side, and fail unless they are equal."""
    with tempfile.TemporaryDirectory() as folder:
        unbroken, resumed = Path(folder, "unbroken"), Path(folder, "resumed")
        train(unbroken, END)
        train(resumed, STOP)
        train(resumed, END)

        print(f"\nstep  {'unbroken: loss, rows':33}stopped and resumed")
        for left, right in zip(steps(unbroken), steps(resumed), strict=True):
            note = "  <- resumed here" if left["step"] == STOP + 1 else ""
            print(f"{left['step']:4}  {describe(left):33}{describe(right)}{note}")
        resumed_weights = weights(resumed)
        same_weights = all(torch.equal(tensor, resumed_weights[name]) for name, tensor in weights(unbroken).items())
        if steps(unbroken) != steps(resumed) or not same_weights:
            raise SystemExit("The two runs differ.")
    print("\nThe two runs agree: the same samples and losses, and bitwise the same weights.")


if __name__ == "__main__":
    main()
