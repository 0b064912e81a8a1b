"""A short run of the soak test. `make soak` runs the full one."""

from tests.soak import FAULT_WEIGHTS, run_soak


def test_create_recovers_from_each_fault(tmp_path):
    expected_counts = dict.fromkeys(FAULT_WEIGHTS, 1)
    assert run_soak(tmp_path, len(expected_counts), seed=7, fault_weights=expected_counts) == expected_counts
