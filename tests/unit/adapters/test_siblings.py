from vllm_probe.adapters.siblings import Families, Family
from vllm_probe.formats.scheduler import SchedulerStep


def family(families, key, added, *, inputs=1, has_begun=False):
    own = Family(None, inputs)
    own.has_begun = has_begun
    for _ in range(added):
        families.add(key, own)
    return own


def counted(families, running, waiting):
    row = SchedulerStep("", 0, 0, 0, 0, 0, 0, 0, 0, running, waiting, 0, running, 0, 0, 0, 0)
    families.count_once(row, running + waiting)
    return *row.request_counts, row.beside_bulk, row.blocked


def test_samples_are_shares_of_their_request():
    families = Families(is_pooling=False)
    for key in range(3):
        family(families, key, 4)
    assert counted(families, 8, 4) == (2, 1, None, None)


def test_only_single_inputs_wait_behind_a_bulk_request():
    families = Families(is_pooling=True)
    family(families, "bulk", 100, has_begun=True)
    family(families, "more bulk", 100)
    assert counted(families, 32, 168) == (1, 1, 0, None)
    family(families, "query", 1)
    family(families, "running query", 1, has_begun=True)
    assert counted(families, 32, 170) == (2, 2, 1, {"bulk": 1})


def test_a_request_is_not_over_while_inputs_are_on_their_way():
    families = Families(is_pooling=True)
    own = family(families, "bulk", 1, inputs=2)
    assert not families.end(own)
    assert not families.open
    families.add("bulk", families.latest["bulk"])
    assert families.end(own)


def test_ended_requests_are_forgotten():
    families = Families(is_pooling=True)
    for key in range(10_000):
        families.end(family(families, key, 1, inputs=2))
    assert not families.open
    assert len(families.latest) < 1000
