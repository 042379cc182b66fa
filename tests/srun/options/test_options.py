"""From command lines, #SBATCH lines, variables and keywords to specs."""

import os
import random
import shlex
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import msgspec
import pytest

from stepwire.schemas.errors import UnknownOption, UsageError
from stepwire.schemas.specs import Dependency, Shape, WarningSignal
from stepwire.srun.options.help import help_text
from stepwire.srun.options.keywords import keywords_to_argv
from stepwire.srun.options.multiprog import task_commands
from stepwire.srun.options.parse import backend_flag, parse_command_line, split_sbatch_arguments
from stepwire.srun.options.parsed import Options
from stepwire.srun.options.script import clean_script, for_real_sbatch
from stepwire.srun.options.specs import job_spec, step_spec
from stepwire.srun.options.table import ALL, options_of

IN_JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "3", "SLURM_NTASKS": "6", "SLURM_NTASKS_PER_NODE": "2"}


def parse(line, environ=None, **keywords):
    command, *argv = shlex.split(line)
    return parse_command_line(command, argv, environ or {}, **keywords)


def step(line, **environ):
    return step_spec(parse(line, environ), environ, b"/cwd", inside_job="SLURM_JOB_ID" in environ)


def job(line, script=None, **environ):
    return job_spec(parse(line, environ, script=script), environ, b"/cwd", script=script)


@pytest.mark.parametrize("command", ALL)
def test_the_table_is_consistent(command):
    names = [name for option in options_of(command) for name in option.names]
    assert len(names) == len(set(names))
    assert {option.field for option in options_of(command)} <= {"", *Options.__struct_fields__}
    assert all(option.flag in help_text(command, "local") for option in options_of(command))


def test_getopt_rules():
    options = parse("srun -luN2 -n 4 --tasks-per=2 -K0 --lab --cpu_bind v --job-n -x ray -n1 -- python")
    assert (options.label, options.unbuffered, options.kill_on_bad_exit) == (True, True, False)
    assert (options.nodes, options.ntasks, options.ntasks_per_node, options.job_name) == ((2, 2), 4, 2, "-x")
    assert options.argv == (b"ray", b"-n1", b"--", b"python")
    assert parse("srun -K -- -l").argv == (b"-l",)
    assert parse("srun -W5 x").wait_seconds == 5
    assert parse("sbatch -W x").wait


@pytest.mark.parametrize(
    ("line", "error", "cause"),
    [
        ("srun --ntaks=2 x", UnknownOption, "did you mean --ntasks"),
        ("srun --no x", UnknownOption, "ambiguous"),
        ("srun -n", UnknownOption, "needs a value"),
        ("srun --pty=1 x", UnknownOption, "takes no value"),
        ("srun -n0 x", UsageError, "--ntasks: '0'"),
        ("srun -n1", UsageError, "no command"),
        ("srun --begin=now x", UsageError, "--begin is not supported"),
        ("srun --mpi=pmix x", UsageError, "stepwire tap"),
        ("srun a : b", UsageError, "heterogeneous"),
        ("srun --container-image=i x", UsageError, "STEPWIRE_CONTAINERS=host"),
        ("srun --label-format '{task.real}' x", UsageError, "unknown field"),
        ("srun --label-format '{node:d}' x", UsageError, "cannot be filled"),
        ("srun --label-format '{task:99999999}' x", UsageError, "unknown field"),
        ("sbatch -a 0-3999999 --wrap x", UsageError, "20000"),
        ("sbatch -d afterok --wrap x", UsageError, "not a dependency"),
        ("sbatch --wrap x y", UsageError, "one or the other"),
    ],
)
def test_refusals(line, error, cause):
    with pytest.raises(UsageError, match=cause) as caught:
        job(line)
    assert type(caught.value) is error


def test_one_notice():
    line = "srun --mem=1G --wckey a --mem 2GB -p gpu x"
    assert parse(line).notice.startswith("accepted but not enforced: --mem, --wckey (")
    assert parse(line).exports == {"SLURM_MEM_PER_NODE": "2048"}
    assert parse(line, {"STEPWIRE_QUIET_FLAGS": "1"}).notice == parse("srun -Q --mem=1 x").notice == ""
    assert "--dependency" in parse("srun -d afterok:1 x", IN_JOB).notice


def test_directives_and_precedence():
    script = b"""#!/bin/bash
#SBATCH -J inside -p a --time   1-02:03:04
#SBATCH -N 2 --signal=B:USR2@90 # -N 3

  # a remark
#SBATCH --output="%x $HOME.txt" --array=3-7:2%2 -d afterok:1:2_3?singleton
echo
#SBATCH --no-such-option
"""
    spec = job("sbatch -J outside job.sh --flag", script, SBATCH_PARTITION="b", SBATCH_JOB_NAME="c")
    assert (spec.name, spec.partition, spec.time_limit_seconds, spec.shape.min_nodes) == (
        "outside",
        "b",
        93840,
        2,
    )
    assert spec.warning == WarningSignal(signal=12, seconds=90, batch_only=True)
    assert spec.any_dependency and spec.dependencies[1] == Dependency(kind="afterok", job=2, array_task=3)
    batch = spec.batch
    assert (batch.stdout.pattern, batch.array, batch.array_throttle) == (b"%x $HOME.txt", (3, 5, 7), 2)
    assert batch.process.argv == (b"--flag",)
    with pytest.raises(UnknownOption, match="line 2 of the script"):
        job("sbatch x", b"#!/bin/sh\n#SBATCH --no-such-option\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_scripts_from_windows(encoding):
    assert clean_script("\r\n#!/bin/sh\r\necho é\r\n".encode(encoding), "x") == "#!/bin/sh\necho é\n".encode()


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "empty"), (b"echo", "#!"), (b"#!/bin/sh\n\0", "NUL"), (b"#!/bin/sh\rx", "carriage")],
)
def test_bad_scripts(data, cause):
    with pytest.raises(UsageError, match=cause):
        clean_script(data, "x")


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ("", Shape(min_nodes=3, max_nodes=3, ntasks=6, ntasks_per_node=2)),
        ("-w n2", Shape(min_nodes=3, max_nodes=3, ntasks=6, ntasks_per_node=2, nodelist=("n2",))),
        ("-N1 -n4", Shape(min_nodes=1, max_nodes=1, ntasks=4)),
        ("--ntasks-per-node=1", Shape(min_nodes=3, max_nodes=3, ntasks_per_node=1)),
        ("--jobid=8 -n1", Shape(ntasks=1)),
        ("-m arbitrary -w b,a,b", Shape(ntasks=3, nodelist=("b", "a", "b"), distribution="arbitrary")),
    ],
)
def test_shapes_inside_a_job(flags, shape):
    assert step(f"srun {flags} x", **IN_JOB).shape == shape


def test_step_names():
    assert step("srun /bin/x", SLURM_JOB_NAME="outer", **IN_JOB).name == "x"
    assert step("srun /bin/x", SLURM_JOB_NAME="outer").name == "outer"


@pytest.mark.parametrize(
    ("export", "values"),
    [
        ("ALL", b"ab-"),
        ("NONE", b"---"),
        ("A", b"a--"),
        ("C=c", b"--c"),
        ("ALL,C=c,B=x", b"abc"),
        ("C='1,2'", b"--1,2"),
    ],
)
def test_export(export, values):
    environment = step(f'srun "--export={export}" x', A="a", B="b", STEPWIRE_HOME="/h").process.environment
    assert b"".join(environment.get(name, b"-") for name in (b"A", b"B", b"C")) == values
    assert environment[b"STEPWIRE_HOME"] == b"/h" and b"PYTHONUNBUFFERED" not in environment


def test_a_new_job_forgets_the_outer_one():
    spec = job("sbatch --export=ALL,B=new --wrap x", B="b", SLURM_PROCID="1", PYTHONUNBUFFERED="", **IN_JOB)
    assert spec.shape == Shape()
    expected = {b"B": b"new", b"PYTHONUNBUFFERED": b"", b"SLURM_EXPORT_ENV": b"ALL,B=new"}
    assert spec.batch.process.environment == expected
    assert step("srun x").process.environment == {}


def test_forwarding_reaches_inner_steps():
    batch = job("sbatch -D 'a[1]' --forward-files '\udcff*.log' --forward-ray --wrap x").batch
    environ = {os.fsdecode(name): os.fsdecode(value) for name, value in batch.process.environment.items()}
    assert step("srun x", **environ).forwarding == batch.forwarding
    assert batch.forwarding.globs == (b"/cwd/a[[]1]/\xff*.log",)


def test_containers():
    line = "srun --container-image=i --no-container-mount-home x"
    assert "on the host" in parse(line, {"STEPWIRE_CONTAINERS": "host"}).notice
    process = step(line, STEPWIRE_CONTAINER_COMMAND="run 'a b'", STEPWIRE_CONTAINER_NAME="outer").process
    assert process.argv == (b"run", b"a b", b"x")
    assert process.environment[b"STEPWIRE_CONTAINER_IMAGE"] == b"i"
    assert b"STEPWIRE_CONTAINER_NAME" not in process.environment


def test_multi_prog():
    commands = task_commands(b"# ranks\r\n0 a 'b  c'\r\n1,3 w %t %o\r\n* o %t\r\n", 4, (b"z",))
    assert [b"|".join(commands[task]) for task in range(4)] == [b"a|b  c|z", b"w|1|0|z", b"o|2|z", b"w|3|1|z"]
    with pytest.raises(UsageError, match="no command for task 1"):
        task_commands(b"0,2 a", None)


def test_on_top_of_a_real_slurm():
    line = "srun -lN2-4:2 --mpi pmix --site=1 -o f --backend slurm -w /missing --container-image i -u app -l"
    options = parse(line, foreign=True)
    slurms = b"-l -N2-4:2 --mpi pmix --site=1 -o f -w /missing --container-image i -u"
    assert b" ".join(options.passthrough) == slurms
    assert (options.argv, options.output, options.label, options.notice) == ((b"app", b"-l"), b"f", True, "")
    assert backend_flag("srun", shlex.split(line)[1:]) == "slurm"
    assert backend_flag("srun", ["--what", "app", "--backend=slurm"]) is None
    assert split_sbatch_arguments(["-J", "a", "job.sh", "--wrap=x"]) == (b"job.sh", None)


def test_own_options_are_moved_out_of_slurms_sight():
    script = b"#!/bin/sh\n#SBATCH --site v --forward-files '*' -J 'a b'\n"
    script += b"#SBATCH --forward-ray\n#SBATCH -N1 #c\nx\n"
    moved = b"#!/bin/sh\n#SBATCH --site v -J a\\ b #STEPWIRE --forward-files *\n"
    moved += b"#STEPWIRE --forward-ray\n#SBATCH -N1 #c\nx\n"
    assert for_real_sbatch(script) == for_real_sbatch(moved) == moved
    before, after = (parse_command_line("sbatch", [], {}, script=s, foreign=True) for s in (script, moved))
    assert before == after and after.forward_ray


@pytest.mark.parametrize("foreign", [False, True])
def test_own_lines_of_a_header(foreign):
    text = "\ufeff#!/bin/sh\r\n#STEPWIRE --hang-after 10m --notify 'a #b' # why\r\n#STEPWIRE-SETTINGS x\r\n"
    text += "#STEPWIRE: the submitted script follows\r\n##STEPWIRE --bad\r\ntrue\r\n#STEPWIRE --bad\r\n"
    script = clean_script(text.encode(), "job.sh")
    options = parse_command_line("sbatch", [], {}, script=script, foreign=foreign)
    assert (options.hang_after, options.notify) == (600, b"a #b")
    for line, cause in {
        " --hang-aftr 1": "did you mean --hang-after",
        " --hang-after": "needs a value",
        " -N2": "put it in an #SBATCH line",
        " --notify a b": "quote values",
        ": --hang-after 1": "without a colon",
    }.items():
        with pytest.raises(UsageError, match=f"line 2 of the script: .*{cause}"):
            parse_command_line(
                "sbatch", [], {}, script=f"#!/bin/sh\n#STEPWIRE{line}".encode(), foreign=foreign
            )


def test_keywords():
    keywords = {
        "nodes": (1, 2),
        "working_directory": b"/\xff \n",
        "standard_output": Path("-o"),
        "time": timedelta(hours=25, seconds=1),
        "array": range(0, 6, 2),
        "required_nodes": ["n1", "n2"],
        "dependencies": {"afterok": [3, 4]},
        "is_requeueable": False,
        "environment": {"A": "1,'2'=\n"},
        "account": None,
        "wrap": "x",
    }
    options = parse_command_line("sbatch", keywords_to_argv("sbatch", keywords), {})
    spec = job_spec(options, {"A": "0"}, b"/")
    assert (spec.work_dir, spec.time_limit_seconds, len(spec.dependencies)) == (b"/\xff \n", 90060, 2)
    assert spec.shape == Shape(min_nodes=1, max_nodes=2, nodelist=("n1", "n2"))
    assert (spec.batch.stdout.pattern, spec.batch.array, spec.batch.requeue) == (b"-o", (0, 2, 4), False)
    assert spec.batch.process.environment[b"A"] == b"1,'2'=\n"


@pytest.mark.parametrize(
    ("name", "value"),
    [("nodes", True), ("nodes", 1.5), ("nodes", 0), ("label", "no"), ("output", 1.0), ("time", timedelta(0))]
    + [("time", -1), ("chdir", "a\0"), ("environment", {"A": 1}), ("hold", True), ("job_name", ["a"])],
)
def test_bad_keywords(name, value):
    with pytest.raises(UsageError, match=name):
        keywords_to_argv("srun", {name: value})


def test_unknown_keywords():
    with pytest.raises(UnknownOption, match="did you mean working_directory"):
        keywords_to_argv("sbatch", {"work_directory": "/"})


@pytest.mark.parametrize("command", ALL)
def test_fuzz(command, tmp_path, monkeypatch):
    """Whatever is accepted can be sent to the controller."""
    monkeypatch.chdir(tmp_path)
    rng = random.Random(4)
    table = [option for option in options_of(command) if option.field or option.exported_as]
    pieces = [
        *"0127n-,:%@=[]{}'\"\\#?_+ \0²\udcff",
        "9" * 30,
        "afterok:",
        "ALL",
        "USR1",
        "{task",
        "arbitrary",
    ]

    def text():
        return "".join(rng.choices(pieces, k=rng.choice([1, 1, 2, 5])))

    def words():
        return [
            rng.choice([text(), *[f"{rng.choice(table).flag}={text()}"] * 9]) for _ in range(rng.randrange(3))
        ]

    for _ in range(2500):
        environ = {variable: text() for variable in rng.choice(table).variables[:1]}
        script = os.fsencode(f"#!/bin/sh\n#SBATCH {' '.join(words())}\n") if command == "sbatch" else None
        with suppress(UsageError):
            options = parse_command_line(command, [*words(), "x"], environ, script=script)
            specs = [job_spec(options, environ, b"/", script=script)]
            specs += [step_spec(options, environ, b"/", inside_job=True)] if command == "srun" else []
            for spec in specs:
                assert msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=type(spec)) == spec
        with suppress(UsageError):
            parse_command_line(command, words(), environ, script=script, foreign=True)
            for_real_sbatch(script or b"")
        with suppress(UsageError):
            task_commands(os.fsencode(f"{text()} {text()}\n* {text()}"), 3)
        with suppress(UsageError):
            value = rng.choice(
                [text(), True, -1, 10**5000, float("nan"), [text()], {1: 2}, range(0), object()]
            )
            keywords_to_argv(command, {rng.choice(table).names[0].replace("-", "_"): value})


def test_sruns_own_variables_for_its_streams():
    environ = {"SRUN_OUTPUT": "o", "SRUN_ERROR": "e", "SRUN_INPUT": "i"}
    parsed = parse("srun --treewidth 8 true", environ)
    assert (parsed.output, parsed.error, parsed.input, parsed.argv) == (b"o", b"e", b"i", (b"true",))
