"""The timed loops, on a clock that only the writes move."""

from types import SimpleNamespace

import pytest

from onewriter_bench import meter as meter_module
from onewriter_bench.meter import Meter


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100)

    def sleep(seconds):
        clock.now += seconds

    clock.sleep = sleep
    monkeypatch.setattr(meter_module, "clock", lambda: clock.now)
    monkeypatch.setattr(meter_module, "time", clock)
    return clock


@pytest.fixture
def meter(clock):
    meter = Meter((TimeoutError,))
    meter.open_window(110, seconds=10, offset=1)
    return meter


def test_a_wait_that_outlasts_the_window_counts_in_full(meter, clock):
    def write(sequence):
        clock.sleep([2, 3, 50][sequence])
        return (sequence,)

    meter.repeat(write)
    assert list(meter.tally.write_waits) == [2, 3, 50]
    assert meter.tally.acks == [(0,), (1,), (2,)]
    assert (meter.tally.acks_in_window, meter.tally.elapsed) == (2, 56)


def test_a_failed_write_is_timed_but_not_acknowledged(meter, clock):
    def write(sequence):
        clock.sleep(3)
        if sequence == 1:
            raise TimeoutError("too slow")
        return (sequence,)

    meter.repeat(write)
    assert meter.tally.acks == [(0,), (2,)]
    assert list(meter.tally.error_waits) == [3]
    assert meter.tally.first_error == "TimeoutError: too slow"


def test_a_pipeline_is_bounded_and_drained(meter, clock):
    flying, depths = set(), []

    def submit(sequence):
        def result():
            clock.sleep(1)
            flying.remove(sequence)
            if sequence == 5:
                raise TimeoutError

        flying.add(sequence)
        depths.append(len(flying))
        return SimpleNamespace(result=result), (sequence,)

    meter.pipeline(submit, depth=4)
    assert (max(depths), flying) == (4, set())
    assert meter.tally.acks == [(sequence,) for sequence in range(12) if sequence != 5]
    assert list(meter.tally.write_waits) == [1, 2, 3] + [4] * 8
    assert list(meter.tally.error_waits) == [4]
    assert meter.tally.elapsed == 13


def test_a_reader_s_pauses_are_not_waits(meter, clock):
    meter.poll(lambda: clock.sleep(1), interval=2)
    assert list(meter.tally.read_waits) == [1, 1, 1]
    assert not meter.tally.writer
