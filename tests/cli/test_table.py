import sys

import click

from kelpiex._cli.table import print_table

ROWS = [("測定", "done", "one two three four"), ("a\x1b[2Jb", "failed", "first\nsecond")]


def test_a_log_gets_aligned_plain_text_and_whole_lines(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    print_table(("run", "status", "notes"), ROWS, title="Title")
    assert capsys.readouterr().out.splitlines() == [
        "Title",
        "run        status  notes",
        "測定       done    one two three four",
        r"a\x1b[2Jb  failed  first",
        "                   second",
    ]


def test_a_terminal_gets_colours_and_lines_that_fit(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "29")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    print_table(("run", "status", "notes"), [ROWS[0], ("測定" * 4, "", "")])
    shown = capsys.readouterr().out
    assert click.unstyle(shown).splitlines() == [
        "run        status  notes",
        "測定       done    one two",
        "                   three four",
        "測定測定",
        "測定測定",
    ]
    assert sys.platform == "win32" or click.style("done", "green") in shown
