"""Work is shared among threads wherever it is asked for, and is over when the call ends."""

import threading

import pytest

from ckptfmt._model.options import option, spelt_as_flags
from ckptfmt._storage.threads import for_each


def test_helpers_spell_options_as_their_caller_does():
    both_at_work, spellings = threading.Barrier(2, timeout=30), []

    def work(_):
        both_at_work.wait()
        spellings.append(str(option("force", True)))

    with spelt_as_flags():
        for_each(work, range(2))
    assert spellings == ["--force", "--force"]


def test_an_error_waits_for_the_work_in_hand():
    caller, finished = threading.get_ident(), []
    both_at_work = threading.Barrier(2, timeout=30)

    def work(item):
        both_at_work.wait()
        if threading.get_ident() == caller:
            raise KeyboardInterrupt
        threading.Event().wait(0.05)
        finished.append(item)

    with pytest.raises(KeyboardInterrupt):
        for_each(work, range(2))
    assert len(finished) == 1


def test_it_needs_no_lock_that_an_interrupted_thread_may_hold():
    done = []
    with threading._active_limbo_lock:
        for_each(done.append, range(100))
    assert sorted(done) == list(range(100))
