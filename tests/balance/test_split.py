import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dra_daemon.balance.split import Speed, chunk_size

speeds = st.just(Speed()) | st.builds(Speed, st.floats(1, 1e9), st.floats(1e-6, 1e4))


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.integers(1, 10**9), st.lists(speeds, min_size=1, max_size=8))
def test_a_chunk_is_never_empty_nor_more_than_waits(waiting, everyone):
    assert 1 <= chunk_size(waiting, everyone[0], everyone) <= waiting


def test_chunks_follow_speed():
    fast, slow = Speed(9000, 1), Speed(3000, 1)
    ratio = chunk_size(1000, fast, [fast, slow]) / chunk_size(1000, slow, [fast, slow])
    assert ratio == pytest.approx(3, rel=0.02)


def test_speed_forgets_an_hour_within_seconds():
    speed = Speed().after(3_600_000, 3600)
    for _ in range(60):
        speed = speed.after(10, 0.1)
    assert speed.items_per_second == pytest.approx(100, rel=0.01)
