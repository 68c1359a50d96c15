import threading
import types

from jaxltl.cli import display, progress_lines


def test_redirected_output_gets_lines_at_intervals_and_on_completion(monkeypatch, capsys):
    clock, has_printed, print_stage = types.SimpleNamespace(seconds=0), threading.Event(), progress_lines._print_stage

    def print_and_notify(name, stage):
        print_stage(name, stage)
        if stage.latest.completed == 3000:
            has_printed.set()

    monkeypatch.setattr(progress_lines, "INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(progress_lines, "time", types.SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(progress_lines, "_print_stage", print_and_notify)
    with display.show_progress() as progress:
        # The first 60 seconds are compilation. After them, the rate is 100 updates a second.
        for clock.seconds, completed in [(0, 0), (60, 1000), (80, 3000)]:
            progress("training ippo", completed, 10_000)
        assert has_printed.wait(timeout=30)
        clock.seconds = 150
        progress("training ippo", 10_000, 10_000)
    lines = capsys.readouterr().err.splitlines()
    assert "training ippo: 30% (3,000 of 10,000 updates), 0:01:20 elapsed, about 0:01:10 left" in lines
    assert lines.count("training ippo: 100% (10,000 of 10,000 updates), 0:02:30 elapsed") == 1


def test_lines_show_compilation_and_count_down_between_reports(monkeypatch, capsys):
    clock = types.SimpleNamespace(seconds=30)
    monkeypatch.setattr(progress_lines, "time", types.SimpleNamespace(monotonic=lambda: clock.seconds))
    reports = [progress_lines._Report(100 * completed, completed, 4) for completed in range(3)]
    progress_lines._print_stage("slip=0: training ippo", progress_lines._Stage(reports[0], None, reports[0]))
    for clock.seconds in (230, 260, 500):
        progress_lines._print_stage("points", progress_lines._Stage(*reports))
    assert capsys.readouterr().err.splitlines() == [
        "slip=0: training ippo: compiling (0 of 4 updates), 0:00:30 elapsed",
        "points: 50% (2 of 4), 0:03:50 elapsed, about 0:02:50 left",
        "points: 50% (2 of 4), 0:04:20 elapsed, about 0:02:20 left",
        "points: 50% (2 of 4), 0:08:20 elapsed",
    ]
