"""What needs a child process: imports, standard output and the exit status."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.command_line import make_clicks, write_libsvm

import fastlogit as fl

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.name != "posix", reason="needs pipes and signals"),
]


def get_environment():
    environment = os.environ | {"PYTHONPATH": str(Path(fl.__file__).parents[1])}
    environment.pop("PYTHONUNBUFFERED", None)
    return environment


@pytest.fixture
def run_process(shell):
    """Runs Python beside a file and its model, and returns the status and standard error."""
    write_libsvm("a.svm", *make_clicks(600))
    shell("train a.svm --model m --epochs 1")

    def run(*arguments, **streams):
        command = [sys.executable, *arguments]
        process = subprocess.run(command, stderr=subprocess.PIPE, env=get_environment(), **streams)
        return process.returncode, process.stderr.decode()

    return run


def test_help_and_info_import_nothing_heavy(run_process, run_python):
    output = run_python("""
        import contextlib, sys
        from fastlogit._cli.main import main

        for command in (["--help"], ["train", "--help"], ["info", "m"]):
            with contextlib.suppress(SystemExit):
                main(command)
        print({"numba", "sklearn", "scipy", "matplotlib"} & set(sys.modules))
    """)
    assert "usage: fastlogit train" in output and "model: LogisticSGD" in output
    assert output.endswith("set()\n")


def test_data_commands_do_not_import_scikit_learn(shell, run_python):
    write_libsvm("a.svm", *make_clicks(600))
    Path("a.csv").write_text("click,site,count\n" + "1,a,3\n0,b,5\n" * 20)
    shell("train a.svm --model exact --type exact")
    output = run_python("""
        import sys
        from fastlogit._cli.main import main

        for command in (
            "train a.svm --model m",
            "train a.svm --model m --type fm --init-model exact",
            "evaluate a.svm --model exact",
            "train a.csv --label click --model m",
            "predict a.csv --model m --id site",
            "evaluate a.csv --model m",
            "export m n",
        ):
            assert main(command.split()) == 0
        print({"sklearn", "pandas"} & set(sys.modules))
    """)
    assert output.endswith("set()\n")


def test_closed_pipe_exits_quietly(run_process):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        assert run_process("-m", "fastlogit", "info", "m", stdout=pipe) == (141, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_full_output_device_is_one_line(run_process):
    with open("/dev/full", "w") as full:
        result = run_process("-m", "fastlogit", "info", "m", stdout=full)
    assert result == (1, "fastlogit: error: No space left on device\n")


def test_sigint_kills_the_process_after_one_line(shell):
    os.mkfifo("pipe")
    code = """if True:
        import signal
        from fastlogit._cli.main import run_as_program

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        run_as_program()
    """
    command = [sys.executable, "-c", code, "info", "pipe"]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, env=get_environment()) as process,
        open("pipe", "w"),  # returns once the command has opened it
    ):
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1] == b"fastlogit: error: interrupted\n"
    assert process.returncode == -signal.SIGINT


@pytest.mark.parametrize("name", ["a.svm", "v.svm", "m", "first", "curve.png"])
def test_output_may_not_go_to_a_file_of_the_command(shell, name):
    command = "train a.svm --validation v.svm --model m --init-model first --plot curve.png"
    captured = os.dup(1)
    with open(name, "a") as file, open(captured) as _:
        os.dup2(file.fileno(), 1)
        try:
            message = shell.error(command)
        finally:
            os.dup2(captured, 1)
    assert f"standard output is redirected to {name}" in message
