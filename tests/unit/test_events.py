import json
import os
import threading

import pytest

from vla_runtime import InputError
from vla_runtime.common import events
from vla_runtime.common.events import EventLog


def test_files_rotate_at_their_size_and_keep_the_newest_lines_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "FILE_BYTES", 1000)
    with EventLog(tmp_path / "new" / "log.jsonl") as log:
        for number in range(200):
            log.write("task", number=number, task="100% é\n\x1b\ud800", nothing=None)
    files = sorted((tmp_path / "new").iterdir(), reverse=True)
    assert [file.name for file in files] == [f"log.jsonl{end}" for end in (".4", ".3", ".2", ".1", "")]
    assert all(file.stat().st_size <= 1000 for file in files)
    kept = [json.loads(line) for file in files for line in file.read_text("ascii").splitlines()]
    assert [event["number"] for event in kept] == list(range(200 - len(kept), 200))
    assert kept[-1] | {"time": None} == {
        "format_version": 1,
        "time": None,
        "process": os.getpid(),
        "event": "task",
        "number": 199,
        "task": "100% é\n\x1b\ud800",
    }


def test_a_disk_that_hangs_holds_no_writer_up_and_the_log_says_what_was_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "MAX_UNWRITTEN", 3)
    hung, free, emit = threading.Event(), threading.Event(), events._Handler.emit
    written = threading.Semaphore(0)

    def slowly(handler, record):
        hung.set()
        free.wait(60)
        emit(handler, record)
        written.release()

    monkeypatch.setattr(events._Handler, "emit", slowly)
    with EventLog(file := tmp_path / "log.jsonl") as log:
        log.write("first")
        hung.wait(60)
        for _ in range(10):
            log.write("more")
        free.set()
        assert all(written.acquire(timeout=60) for _ in range(4))
        log.write("last")
    assert [json.loads(line).get("dropped_before") for line in file.read_text().splitlines()] == [None] * 4 + [7]


def test_only_a_file_that_the_user_chose_must_be_writable(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Choose another --event-log"):
        EventLog.chosen_or_default(tmp_path / "file" / "log.jsonl", "robot")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    log = EventLog.chosen_or_default(None, "robot")
    log.write("connected")
    assert (log.file, len(log.recent), "No events will be kept" in caplog.text) == (None, 1, True)
