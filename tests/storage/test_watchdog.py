import sys
import time

from jax_pretrain_data._src.storage import retry


def test_only_a_running_read_is_reported_and_no_frame_is_looked_at(caplog, monkeypatch):
    """On Python 3.11, walking the frames of a running thread can end in a segmentation fault."""
    monkeypatch.delattr(sys, "_current_frames")
    # A traceback may keep these two alive, as this test does.
    ended, interrupted = retry.watched("ended", patience=60), retry.watched("interrupted", patience=0)
    with ended:
        pass
    with retry.watched("running", patience=0):
        deadline = time.monotonic() + 60
        while "stalled" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
    assert "running: storage has stalled" in caplog.text and "in progress: 1." in caplog.text
    del ended, interrupted
    assert not {"ended", "interrupted"} & {read.path for read in retry._reads.copy().values()}
