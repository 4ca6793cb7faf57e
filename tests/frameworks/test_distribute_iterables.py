"""`distribute` on an IterableDataset."""

import itertools
import random

import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from aligner_data import ConfigError, DataError, Topology, distribute

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class SizedStream(Stream):
    def __init__(self, rows, length=None):
        self.rows, self.length = rows, length or len(rows)

    def __len__(self):
        return self.length


class ShardedByWorker(SizedStream):
    def __iter__(self):
        worker = get_worker_info()
        return iter(self.rows[worker.id :: worker.num_workers])


class ShuffledByTheGlobalGenerator(SizedStream):
    def __iter__(self):
        rows = list(self.rows)
        while rows:
            yield rows.pop(random.randrange(len(rows)))


def shard_in_the_worker(_):
    worker = get_worker_info()
    worker.dataset.rows = worker.dataset.rows[worker.id :: worker.num_workers]


def loader_of(stream, batch_size=8, **settings):
    return DataLoader(stream, batch_size, collate_fn=list, **settings)


def batches_of(*starts, size=8):
    return [list(range(start, start + size)) for start in starts]


def test_three_workers_give_whole_batches_in_sequence_and_a_true_len():
    loader = distribute(loader_of(SizedStream(range(46)), num_workers=3, drop_last=True))
    assert (len(loader), list(loader)) == (5, batches_of(0, 8, 16, 24, 32))


@pytest.mark.parametrize("kind", [Stream, SizedStream])
def test_two_ranks_lose_only_the_short_batch_and_count_the_repeat(kind):
    loader = loader_of(kind(range(46)), num_workers=2, drop_last=True)
    shares = [distribute(loader, topology=Topology(rank, 2)) for rank in range(2)]
    assert [list(share) for share in shares] == [batches_of(0, 16, 32), batches_of(8, 24, 0)]
    assert [share.repeated_samples for share in shares] == [8, 8]


def test_an_iterable_has_a_len_only_if_the_users_has():
    with pytest.raises(TypeError, match="no len"):
        len(distribute(loader_of(Stream(range(46)))))


def test_an_iterable_without_batching_deals_single_items():
    assert list(distribute(DataLoader(Stream("abcde"), None), topology=Topology(1, 2))) == ["b", "d", "a"]


@pytest.mark.parametrize(
    ("stream", "init"), [(ShardedByWorker(range(32)), None), (SizedStream(range(32)), shard_in_the_worker)]
)
def test_an_iterable_that_shards_itself_by_worker_loses_no_row(stream, init):
    assert list(distribute(loader_of(stream, num_workers=2, worker_init_fn=init))) == batches_of(0, 8, 16, 24)


def test_a_shuffle_by_the_global_generator_is_the_same_in_every_worker_and_new_in_each_epoch():
    def rows(workers, consumed):
        loader = loader_of(ShuffledByTheGlobalGenerator(range(32)), 4, num_workers=workers)
        shares = [distribute(loader, consumed_samples=consumed, topology=Topology(rank, 2)) for rank in range(2)]
        return [row for step in zip(*shares, strict=True) for batch in step for row in batch]

    assert rows(2, 0) == rows(0, 0) != rows(0, 32)
    assert sorted(rows(0, 0)) == list(range(32))


def test_a_hugging_face_stream_is_read_whole_by_workers_and_reshuffles_each_epoch():
    import datasets

    stream = datasets.Dataset.from_dict({"row": range(32)}).to_iterable_dataset(4).shuffle(seed=1, buffer_size=4)
    for epoch in range(2):
        loader = distribute(loader_of(stream, num_workers=2), consumed_samples=32 * epoch)
        got = [record for batch in loader for record in batch]
        stream.set_epoch(epoch)
        assert got == list(DataLoader(stream, None, num_workers=1))


@pytest.mark.parametrize("kind", [Stream, SizedStream])
def test_a_resume_at_every_step_gives_the_rest_of_its_epoch(kind):
    loader, epoch = loader_of(kind(range(18)), 4), [[4, 5, 6, 7], [12, 13, 14, 15], [0, 1, 2, 3]]
    for step, consumed in enumerate([0, 8, 16, 18, 26, 34, 36]):
        resumed = distribute(loader, consumed_samples=consumed, topology=Topology(1, 2))
        assert list(resumed) == epoch[step % 3 :]
        assert resumed.consumed_samples_after(step) == consumed
    with pytest.raises(ConfigError, match="starts at 18"):
        distribute(loader, consumed_samples=24, topology=Topology(1, 2))


def test_an_endless_iterable_resumes():
    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.count()

    loader = distribute(loader_of(Endless()), consumed_samples=160, topology=Topology(1, 2))
    assert list(itertools.islice(loader, 2)) == batches_of(168, 184)


def test_persistent_workers_follow_a_position_that_is_a_function():
    position = [16]
    stream = SizedStream(range(32))
    loader = distribute(loader_of(stream, num_workers=2, persistent_workers=True), consumed_samples=lambda: position[0])
    assert list(loader) == batches_of(16, 24)
    position[0] = 32
    assert list(loader) == batches_of(0, 8, 16, 24)


@pytest.mark.parametrize(("length", "message"), [(24, "yielded 16"), (8, "yielded more")])
def test_a_wrong_length_is_an_error(length, message):
    with pytest.raises(DataError, match=message):
        list(distribute(loader_of(SizedStream(range(16), length))))


def test_an_iterable_that_cannot_be_copied_is_an_error():
    with pytest.raises(ConfigError, match="copy of your Stream, which cannot be copied"):
        list(distribute(loader_of(Stream(row for row in range(16)))))


def test_an_empty_iterable_is_an_error_and_not_an_empty_epoch():
    with pytest.raises(DataError, match="must fill at least one batch"):
        list(distribute(loader_of(Stream([]))))


class ShuffledByItsOwnGenerator(Stream):
    def __init__(self, rows):
        self.rows, self.generator = rows, random.Random(0)

    def __iter__(self):
        return iter(self.generator.sample(self.rows, len(self.rows)))


def test_an_iterable_that_owns_its_generator_loses_no_row_and_resumes():
    def share(rank, position):
        loader = loader_of(ShuffledByItsOwnGenerator(range(10)), 2)
        return distribute(loader, consumed_samples=position, topology=Topology(rank, 2))

    epochs = []
    kept = [share(rank, lambda: 10 * len(epochs)) for rank in range(2)]
    for _ in range(3):
        epochs.append(list(zip(*kept, strict=True)))
        assert sorted([row for step in epochs[-1] for batch in step for row in batch][:10]) == list(range(10))
    assert epochs[0] != epochs[1]
    assert list(zip(share(0, 14), share(1, 14), strict=True)) == epochs[1][1:]


def test_the_seed_that_chose_a_wrapped_hugging_face_streams_rows_is_kept():
    import datasets

    chosen = datasets.Dataset.from_dict({"row": range(32)}).to_iterable_dataset().shuffle(seed=1).take(8)
    assert list(distribute(loader_of(Stream(chosen)), consumed_samples=8)) == [list(chosen)]


def test_a_hugging_face_stream_that_is_split_by_node_is_refused():
    import datasets.distributed

    stream = datasets.Dataset.from_dict({"row": range(32)}).to_iterable_dataset(4)
    with pytest.raises(ConfigError, match="already sharded by its IterableDataset"):
        distribute(loader_of(datasets.distributed.split_dataset_by_node(stream, 0, 2).map(dict)))
    with pytest.raises(ConfigError, match="already sharded by its IterableDataset"):
        iter(distribute(loader_of(Stream(datasets.distributed.split_dataset_by_node(stream, 0, 2)))))


class TellsItsEpochLate(Stream):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.rows.set_epoch(self.epoch)
        return iter(self.rows)


def hugging_face_stream(shards):
    import datasets

    return datasets.Dataset.from_dict({"row": range(64)}).to_iterable_dataset(shards)


def rows_in_epoch(stream, epoch, rows, **settings):
    loader = distribute(loader_of(stream, **settings), consumed_samples=rows * epoch)
    return [record["row"] for batch in loader for record in batch]


@pytest.mark.parametrize("shards", [1, 4])
def test_no_epoch_trains_on_the_rows_taken_from_a_shuffled_hugging_face_stream(shards):
    shuffled = hugging_face_stream(shards).shuffle(seed=42, buffer_size=32)
    taken = {record["row"] for record in shuffled.take(16)}
    rest, by_index = shuffled.skip(16), shuffled.filter(lambda _, index: index >= 16, with_indices=True)
    for stream in (rest, rest.map(dict).shuffle(seed=1), by_index, TellsItsEpochLate(rest)):
        with pytest.warns(UserWarning, match="every epoch repeats the first one's order"):
            assert sorted(rows_in_epoch(stream, 2, 48)) == sorted(set(range(64)) - taken)


@pytest.mark.parametrize("shards", [1, 4])
def test_a_hugging_face_stream_that_is_cut_and_then_shuffled_keeps_its_rows_in_a_new_order(shards):
    stream = hugging_face_stream(shards).skip(16).shuffle(seed=42, buffer_size=32)
    first, second = (rows_in_epoch(stream, epoch, 48) for epoch in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(16, 64))


def test_a_hugging_face_stream_that_is_shuffled_with_no_seed_is_refused():
    with pytest.raises(ConfigError, match="with no seed"):
        iter(distribute(loader_of(hugging_face_stream(4).shuffle().map(dict))))
