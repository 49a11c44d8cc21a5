from calibrant.system import retry
from calibrant.system.retry import Backoff


def pauses(backoff):
    taken = []
    while backoff.wait(taken.append):
        pass
    return taken


def test_pauses_double_up_to_the_longest_and_start_again_after_progress():
    backoff = Backoff(tries=6, longest=0.5)
    for _ in range(2):
        taken = pauses(backoff)
        assert all(
            most / 2 <= each <= most for each, most in zip(taken, [0.1, 0.2, 0.4, 0.5, 0.5], strict=True)
        )
        backoff.reset()


def test_the_seconds_count_from_the_first_failure(monkeypatch):
    backoff, clock = Backoff(seconds=10), iter([100, 100, 105, 105, 110, 110])
    monkeypatch.setattr(retry.time, "monotonic", lambda: next(clock, 110))
    assert len(pauses(backoff)) == 2
