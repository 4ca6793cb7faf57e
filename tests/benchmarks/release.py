"""The first release, taken from the repository's own history, as a peer."""

import io
import subprocess
import sys
import tarfile
from importlib import import_module
from pathlib import Path

COMMIT = "ad2254b"
ROOT = Path(__file__).resolve().parents[2]


def unpack_release(folder):
    """Lay the release's package out under `folder`, as it is when installed."""
    archive = subprocess.run(["git", "archive", COMMIT, "aligner_data", "conf"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise SystemExit(f"This benchmark needs a full clone with the commit {COMMIT}: {archive.stderr.decode()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    (folder / "conf").rename(folder / "aligner_data" / "conf")
    return folder


def in_release(cost, folder, function, *arguments):
    """Run a side whose `aligner_data`, imported from inside the function, is the release. It needs its own process."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "aligner_data"]:
        del sys.modules[name]
    sys.path.insert(0, str(folder))
    if not Path(import_module("aligner_data.module").__file__).is_relative_to(folder):
        raise SystemExit("The release could not be imported in place of the installed package.")
    return function(cost, *arguments)
