"""`DPOTrainer`: the loss is the mean over the real pairs of the whole step."""

from aligner_data import Batch
from aligner_data.huggingface.micro_batches import MicroBatch
from aligner_data.huggingface.sft import IGNORED
from aligner_data.huggingface.trl_adapters import SupervisedAdapter


class DpoAdapter(SupervisedAdapter):
    """A `DPOTrainer` that takes `data=`, the data config, in place of `train_dataset` and `eval_dataset`."""

    arguments_class = "DPOConfig"
    data_needed = "data.task=dpo without data.pack_to"
    metric_gather = "gather"

    def _can_train_on(self, keys: set[str]) -> bool:
        return keys == {"input_ids", "attention_mask", "labels"}

    def _micro_batches(self, batch: Batch) -> list[MicroBatch]:
        weight_of_a_pair = self.args.world_size / len(batch.global_sample_ids)
        micro_batches = []
        for tensors, ids in zip(batch.micro_batches, batch.micro_batch_ids, strict=True):
            real = [place for place, each in enumerate(ids) if each is not None]
            pairs = real or [0]  # every rank must make each pass, so a filler pair stays where there is no other
            rows = [*pairs, *(len(ids) + place for place in pairs)]
            mask = (tensors["labels"][rows] != IGNORED).long()
            inputs = {name: tensors[name][rows] for name in ("input_ids", "attention_mask")}
            chosen, rejected = (int(side.sum()) for side in mask[:, 1:].chunk(2))
            micro_batches.append(
                MicroBatch(
                    inputs={**inputs, "completion_mask": mask},
                    count=len(real),
                    weight=len(real) * weight_of_a_pair,
                    tokens=int(inputs["attention_mask"].sum()) if real else 0,
                    metric_counts={
                        "entropy": chosen + rejected,
                        "mean_token_accuracy": chosen,
                        "logits/chosen": chosen,
                        "logits/rejected": rejected,
                    },
                )
            )
        return micro_batches
