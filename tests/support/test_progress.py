"""Progress where there is no terminal."""

from types import SimpleNamespace

from fd_backends.support import progress


def test_only_a_long_load_is_reported(capsys, monkeypatch):
    times = iter([10, 11, 12.5, 13, 15])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(times)))
    with progress.loading_progress("Load") as update:
        for done in range(1, 6):
            update(done, 5)
    assert capsys.readouterr() == ("", "Load: 3 of 5\nLoad: 5 of 5\n")
