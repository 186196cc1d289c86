from vllm_probe.adapters.siblings import Families, Family
from vllm_probe.formats.scheduler import SchedulerStep


def family(families, key, added, *, inputs=1, has_begun=False):
    own = Family(key, None, inputs)
    own.has_begun = has_begun
    for _ in range(added):
        families.add(own)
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
    assert not families.end(own, 0)
    assert families.find("bulk", 1000) is own
    families.add(own)
    assert families.end(own, 2000)
    assert families.find("bulk", 3000) is None


def test_inputs_that_never_come_are_forgotten():
    families = Families(is_pooling=True)
    families.end(family(families, "hung up", 1, inputs=2), 0)
    assert families.find("hung up", 10**9) is None
