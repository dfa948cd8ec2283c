import os
import subprocess
import sys

import pytest

import kelpiex as kx
from kelpiex._cli import main
from kelpiex._cli.options import expanded
from kelpiex._util.units import parse_seconds
from tests.support.campaigns import add_run, process


def test_the_commands():
    assert sorted(main.commands) == [
        "archive",
        "calibrate",
        "check",
        "convert",
        "demo",
        "explore",
        "export",
        "ls",
        "report",
        "reprocess",
        "restore",
        "simulate",
    ]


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


def test_redirected_output_is_utf_8_whatever_the_code_page(tmp_path):
    add_run(tmp_path / "měření", "DCR_S0C")
    with process("ls", tmp_path, env=os.environ | {"PYTHONIOENCODING": "cp1252"}) as command:
        stdout, stderr = command.communicate()
    assert command.returncode == 0, stderr
    assert "měření" in stdout


def test_brackets_in_an_argument_are_part_of_the_name(tmp_path):
    add_run(tmp_path / "run[1]", "MEANT_S0C")
    add_run(tmp_path / "run1", "OTHER_S0C")
    assert expanded(str(tmp_path / "run[1]" / "*.bin")) == [str(tmp_path / "run[1]" / "MEANT_S0C1.bin")]
    with process("ls", tmp_path / "run[1]") as command:
        stdout, _ = command.communicate()
    assert "MEANT" in stdout


@pytest.mark.parametrize("path", [r"C:\Users\me\mask.json", r"D:\masks\D0.json", r"D:\temp\new.json"])
def test_a_pasted_windows_path_in_a_recipe_gets_a_hint(cli, tmp_path, path):
    (tmp_path / "recipe.toml").write_text(f'[defaults]\nmask = "{path}"\n')
    done = cli("reprocess", tmp_path, "--out", tmp_path / "out", "--recipe", tmp_path / "recipe.toml")
    assert done.exit_code == 2
    assert "single quotes" in done.stderr
