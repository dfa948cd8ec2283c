import subprocess
import sys

import pytest

import kelpiex as kx
from kelpiex._cli import main
from kelpiex._units import parse_seconds


def test_the_commands():
    assert sorted(main.commands) == ["check", "convert", "demo", "ls", "report", "reprocess", "simulate"]


@pytest.mark.parametrize("command", main.commands)
def test_each_help_has_an_example(cli, command):
    assert f"kelpiex {command} " in cli(command, "--help").stdout.partition("Example")[2]


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from kelpiex._cli import main; main(['--help'], standalone_mode=False);"
        "print(sorted({'numpy', 'xarray', 'dask', 'pydantic', 'matplotlib'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1] == "[]"


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("200ns", 2e-7),
        ("9.7 us", 9.7e-6),
        ("8µs", 8e-6),
        ("10MHz", 1e-7),
        ("2 mhz", 5e-7),
        ("1e-7s", 1e-7),
        ("0", 0),
    ],
)
def test_times_with_units(text, seconds):
    assert parse_seconds(text, period=True) == seconds


@pytest.mark.parametrize(
    "flags",
    [
        ("--shutter", "200"),
        ("--shutter", "9,7us"),
        ("--shutter", "1MHz"),
        ("--program", "x"),
        ("--nframes", 0),
    ],
)
def test_a_mistake_in_a_flag_is_a_usage_error(cli, tmp_path, flags):
    result = cli("check", tmp_path, *flags)
    assert result.exit_code == 2
    assert str(flags[1]) in result.stderr


def test_a_folder_without_data_is_a_problem_in_the_data(cli, tmp_path):
    for command in ("ls", "check"):
        result = cli(command, tmp_path)
        assert (result.exit_code, result.stdout) == (1, "")
        assert "holds no raw .bin files" in result.stderr


def test_simulate_writes_a_run_and_never_over_one(cli, tmp_path):
    arguments = ("simulate", tmp_path, "--program", "s1c", "--files", 3, "--nframes", 50, "--shutter", "2us")
    assert cli(*arguments).exit_code == 0
    ds = kx.open_run(tmp_path)
    assert (ds.program, ds.sizes["frame"], ds.shutter_s) == ("S1C", 150, 2e-6)
    assert "never overwritten" in cli(*arguments).stderr
