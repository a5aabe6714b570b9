"""What the progress bar shows between ticks."""

import sys
import threading
import time
from contextlib import closing

from dmlframe.scheduling import progress


def test_a_slow_fit_shows_a_clock_before_its_first_tick_and_never_a_full_bar(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    for name, seconds in (("_PATIENCE", 0.02), ("_CLOCK", 0.01), ("_REDRAW", 0)):
        monkeypatch.setattr(progress, name, seconds)
    printed, deadline = "", time.monotonic() + 10
    with closing(progress.Progress(4, None)) as bar:
        while "fitting" not in printed and time.monotonic() < deadline:
            time.sleep(0.01)
            printed += capsys.readouterr().err
        assert "dmlframe: fitting, " in printed
        bar.tick(1)
        bar.tick(3)
    printed += capsys.readouterr().err
    assert " 25%|" in printed
    assert "100%" not in printed
    assert "dmlframe-progress" not in [thread.name for thread in threading.enumerate()]
