"""A command shows its stage and the time left, and its log is never silent for long."""

from flatten.control import progress
from flatten.control.output import Output
from tests.commands import wait_until


def test_the_items_so_far_give_the_time_left(monkeypatch):
    clock, lines = [0.0], []
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    for _ in progress.counted(lines.append, "Checking", "abc"):
        clock[0] += 60
    assert lines == ["Checking, 1 of 3", "Checking, 2 of 3, about 2 min left", "Checking, 3 of 3, about 60 s left"]


def test_a_log_gets_the_stage_after_each_silence(monkeypatch, capsys):
    monkeypatch.setattr("flatten.control.output.LONGEST_SILENCE_S", 0.05)
    printed = []

    def has_two_lines():
        printed.append(capsys.readouterr())
        return "".join(each.err for each in printed).count("s: Timing [1 of 3]\n") >= 2

    with Output(as_json=True) as output:
        output.status("Timing [1 of 3]")
        wait_until(has_two_lines)
    assert not any(each.out for each in printed), "stdout is kept for the JSON"


def test_a_terminal_shows_the_stage_at_once(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with Output(as_json=False) as output:
        output.status("Tracing the step")
        wait_until(lambda: "Tracing the step" in capsys.readouterr().out)
