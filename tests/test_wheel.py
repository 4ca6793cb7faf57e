import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PROGRAM = """
import sys
from aligner_data import conf
from aligner_data.cli.main import main

print(conf.__file__)
for task in ("sft", "dpo", "ppo"):
    sys.argv = ["aligner-data", "train", "--config-name", task, "trainer.max_steps=1", "trainer.val_check_interval=0"]
    main()
"""


def test_the_wheel_holds_the_whole_package_and_trains_every_task_from_an_empty_folder(tmp_path):
    source, installed, empty = tmp_path / "source", tmp_path / "installed", tmp_path / "empty"
    shutil.copytree(ROOT / "aligner_data", source / "aligner_data", ignore=shutil.ignore_patterns("__pycache__"))
    expected = {path.relative_to(source / "aligner_data") for path in (source / "aligner_data").rglob("*.*")}
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target"]
    subprocess.run([*install, installed, source], check=True)
    assert {
        path.relative_to(installed / "aligner_data") for path in (installed / "aligner_data").rglob("*.*")
    } == expected

    empty.mkdir()
    environment = {**os.environ, "PYTHONPATH": str(installed)}
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=empty, env=environment, capture_output=True, text=True)
    assert done.stdout.startswith(str(installed)), done.stderr
    assert sorted(path.parent.name for path in empty.glob("outputs/*/steps.jsonl")) == ["dpo", "ppo", "sft"], (
        done.stderr
    )
