"""The `aligner-data` command. Hydra is imported only to run a subcommand, so that help comes at once."""

import argparse
import atexit
import gc
import importlib.metadata
import io
import re
import sys

from aligner_data.errors import hide_secrets

_COMMANDS = {
    "train": "run the reference SFT, DPO or PPO loop, or resume it",
    "prepare": "fill the cache and report what was kept, cut and dropped: [verify=true] [to=DIR]",
    "show": "print the samples of a step: [run=DIR] step=N",
    "find": "list the steps that held a row: run=DIR source=S row=R",
    "cache": "list the cache, or clean it: [keep_days=N] [keep_gb=N]",
    "export": "write a run's checkpoint as a Hugging Face model folder: run=DIR to=DIR",
}
_HYDRA_USAGE = """\
Each command is a Hydra app:
  KEY=VALUE                  override a key, as in data.train=chats.jsonl
  --config-name sft|dpo|ppo  the config to start from (default: sft)
  --config-dir DIR           also look for configs in DIR
  --cfg job                  print every key with its value, and exit
  --multirun                 sweep over values, as in data.seed=1,2
  format=json                prepare, show, find and cache print one JSON value"""


def main() -> None:
    """Run the subcommand that the command line names, and leave it the other arguments."""
    parser = argparse.ArgumentParser(
        prog="aligner-data",
        description="Stateless, exactly resumable data loading for LLM post-training.",
        epilog=_HYDRA_USAGE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {importlib.metadata.version('aligner-data')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(
            name,
            help=summary,
            description=summary,
            usage="%(prog)s [OPTION ...] [KEY=VALUE ...]",
            epilog=_HYDRA_USAGE,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
    # Only an override's value may be a URL. argparse and Hydra repeat any other word that they do not know.
    words = [
        word if re.match(r"[\w.+~@/-]*\w=", word) and word[0] != "-" else hide_secrets(word) for word in sys.argv[1:]
    ]
    known, rest = parser.parse_known_args([*map(hide_secrets, words[:1]), *words[1:]])
    # Hydra takes overrides only in one unbroken run, so a flag that was typed between two goes after them.
    rest.sort(key=lambda word: word.startswith("-") or not ("=" in word or word.startswith("~")))
    sys.argv = [f"aligner-data {known.command}", *rest]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a row may hold characters that the terminal lacks
    atexit.register(gc.freeze)  # or Python's last collection takes a sixth of a warm `show`
    from aligner_data.cli import app

    app.run(known.command)
