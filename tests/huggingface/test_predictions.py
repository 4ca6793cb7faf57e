"""`compute_metrics`, `evaluate(dataset)` and `predict`, against the plain trainer."""

import numpy as np
import pytest

from tests.huggingface.trainers import WITH_LOGITS, ported, table
from tests.huggingface.two_ranks import fingerprint_of_rows
from tests.modules import rows_for

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

CHATS, HELD = rows_for("sft", 9), rows_for("sft", 11, "held")
FIELDS = {"per_device_eval_batch_size": 4}
SFT = FIELDS | WITH_LOGITS
METRICS = {"compute_metrics": fingerprint_of_rows, "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}


@pytest.mark.parametrize("fields", [{}, {"packing": True, "max_length": 64}])
def test_compute_metrics_gets_trls_rows_in_trls_order(fields, tmp_path):
    plain = ported("sft", tmp_path, CHATS, SFT, adapt=False, eval_dataset=table(HELD), **METRICS).evaluate()
    port = ported("sft", tmp_path, CHATS, SFT | fields, eval_dataset=table(HELD), **METRICS).evaluate()
    assert (port["eval_rows"], port["eval_fingerprint"]) == (11, plain["eval_fingerprint"])


def test_two_processes_give_compute_metrics_each_row_once(two_ranks, tmp_path):
    plain = ported("sft", tmp_path, CHATS, SFT, adapt=False, eval_dataset=table(HELD), **METRICS).evaluate()
    for results in two_ranks.results:
        assert (results["metrics"]["eval_rows"], results["metrics"]["eval_fingerprint"]) == (
            11,
            plain["eval_fingerprint"],
        )


def test_metrics_by_batch_end_with_one_call_for_the_result(tmp_path):
    calls = []

    def by_batch(prediction, compute_result):
        calls.append((len(prediction.predictions), len(prediction.inputs), len(prediction.losses), compute_result))
        return {"calls": len(calls)}

    fields = {**SFT, "batch_eval_metrics": True, "include_for_metrics": ["inputs", "loss"]}
    metrics = ported("sft", tmp_path, CHATS, fields, eval_dataset=table(HELD), compute_metrics=by_batch).evaluate()
    assert calls == [(4, 4, 4, False), (4, 4, 4, False), (3, 3, 3, True)]
    assert metrics["eval_calls"] == 3


@pytest.mark.parametrize("is_port", [True, False])
@pytest.mark.parametrize(("kind", "task"), [("sft", "sft"), ("dpo", "dpo"), ("reward", "dpo")])
def test_a_dataset_that_is_passed_later_is_read_as_the_others_are(kind, task, is_port, tmp_path):
    rows, few, many = rows_for(task, 9), table(rows_for(task, 3, "few")), table(rows_for(task, 11, "many"))
    options = {"rows": rows} if is_port else {"rows": None, "data": {"train": rows}}
    run = ported(kind, tmp_path, fields=FIELDS, eval_dataset={"few": few, "many": many}, **options)
    run.train()
    both, state = run.evaluate(), run.data_state
    assert run.evaluate(many)["eval_loss"] == pytest.approx(both["eval_many_loss"])
    assert run.evaluate("few")["eval_loss"] == pytest.approx(both["eval_few_loss"])
    assert run.evaluate({"again": few})["eval_again_loss"] == pytest.approx(both["eval_few_loss"])
    assert run.predict(many).metrics["test_loss"] == pytest.approx(both["eval_many_loss"])
    assert both["eval_few_loss"] != both["eval_loss"] != both["eval_many_loss"]
    assert run.data_state == state


def test_predict_gives_the_plain_trainers_scores(tmp_path):
    pairs = rows_for("dpo", 12)  # of a short last batch, the plain trainer returns only the chosen rows
    plain, port = (ported("reward", tmp_path, pairs, FIELDS, adapt=adapt) for adapt in (False, True))
    expected = plain.predict(plain.train_dataset).predictions
    for dataset in (table(pairs), pairs, port.train_dataset):
        np.testing.assert_allclose(port.predict(dataset).predictions, expected, atol=1e-5)
    assert port.predict(pairs[:11]).predictions.shape == (22, 1)
