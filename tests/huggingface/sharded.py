"""Runs with a sharded model or optimizer on two CPU processes. As a script it takes a folder and a ZeRO stage."""

import os
import sys
from pathlib import Path
from unittest import mock

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from tests.huggingface.trainers import WITH_LOGITS, StopAfter, tiny_model, trainer

# With Adam's usual epsilon, a gradient that is only rounding noise would move its weight by a whole step.
FIELDS = {"optim": "adamw_torch", "adam_epsilon": 0.1, "max_steps": 4, "ddp_backend": "gloo"}
RUNS = {"sft": ("sft", {}), "sft-packed": ("sft", {"pack_to": 128}), "dpo": ("dpo", {})}


def unbroken_and_resumed(folder, fields):
    """By name, the weights and the validation loss of an unbroken run, and of one that stopped and went on."""
    results = {}
    for name, (kind, keys) in RUNS.items():
        results[name] = []
        for place, stop, resume in (("unbroken", None, False), ("broken", 2, False), ("broken", None, True)):
            run = trainer(kind, folder / name / place, keys=keys, fields=FIELDS | fields, callbacks=[StopAfter(stop)])
            run.train(resume_from_checkpoint=resume)
            torch.distributed.barrier()
            if not stop:
                results[name].append((_weights(run), run.evaluate()["eval_loss"]))
    return results


def _weights(run):
    parameters = dict(run.accelerator.unwrap_model(run.model).named_parameters())
    if run.is_deepspeed_enabled:
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(parameters.values())):
            return {name: each.detach().clone() for name, each in parameters.items()}
    return {
        name: (each.full_tensor() if isinstance(each, DTensor) else each).detach() for name, each in parameters.items()
    }


def with_fsdp(folder):
    """accelerate turns FSDP on only for accelerators, though all of it runs on CPUs."""
    build = AcceleratorState.__init__

    def with_the_plugin(self, *others, fsdp_plugin=None, **keywords):
        build(self, *others, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin is not None:
            self.fsdp_plugin = fsdp_plugin
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    with mock.patch.object(AcceleratorState, "__init__", with_the_plugin), mock.patch.dict(os.environ):
        return unbroken_and_resumed(folder, {"fsdp": True, "fsdp_config": {"version": 2}})


def with_tensor_parallelism(folder):
    """By trainer, the weights and the metrics after an epoch. accelerate only takes accelerators for devices."""
    if torch.distributed.get_rank() == 0:
        tiny_model(vocabulary=260).save_pretrained(folder)
    torch.distributed.barrier()
    results, options = {}, {"compute_metrics": lambda prediction: {"rows": len(prediction.label_ids)}}
    for kind in ("plain", "sft", "dpo"):
        AcceleratorState._reset_state()
        model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
        others = {"ref_model": tiny_model(vocabulary=260)} if kind == "dpo" else {}
        fields = {"max_steps": 3, **(WITH_LOGITS if kind == "sft" else {})}
        with mock.patch.object(Accelerator, "multi_device", True):
            run = trainer(kind, folder, model=model, fields=fields, **options, **others)
            run.train()
            results[kind] = _weights(run), run.evaluate()
    AcceleratorState._reset_state()
    return results


def with_zero(folder, stage):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed.comm.torch  # noqa: F401

    # Its shared-memory kernel needs a compiler, and accelerate finds no back end for CPUs once DeepSpeed is on.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
    sizes = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size"), "auto")
    config = {**sizes, "zero_optimization": {"stage": stage}, "zero_allow_untested_optimizer": True}
    fields = {"use_cpu": False, "deepspeed": {**config, "gradient_clipping": "auto"}}
    return unbroken_and_resumed(folder, fields)


if __name__ == "__main__":
    where = Path(sys.argv[1])
    torch.save(with_zero(where, int(sys.argv[2])), where / f"rank-{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()
