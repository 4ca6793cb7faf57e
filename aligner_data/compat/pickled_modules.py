"""A `DataModule` that was pickled before format 3. Only its config is read, and the data is opened again from that."""

import io
import pickle
from dataclasses import replace
from typing import Any

from aligner_data.config.schema import DataConfig
from aligner_data.topology import Topology


class _Skipped:
    """Stands for any object of ours but the config and the topology."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _ConfigUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "aligner_data":
            return super().find_class(module, name)
        return {"DataConfig": DataConfig, "Topology": Topology}.get(name, _Skipped)


def arguments_of_run(pickled: bytes) -> tuple[DataConfig, Topology, Any]:
    """The config, the topology and the `collate_fn` of the pickled run."""
    run = _ConfigUnpickler(io.BytesIO(pickled)).load()
    functions = [vars(each).get("_collate_fn") for each in run["pool"].collators]
    return replace(run["config"], rules_version=1), run["topology"], next(filter(None, functions), None)
