"""What job scripts are made of. Each fragment gives the same result on every run under plain Slurm.

Slurm mixes tasks' output at 1,024 bytes, so tasks that share a file write little, and it is sorted or `.any`.
`f` is a file name that is the fragment's own. programs/ has `emit`, `pause`, `await`, `usage` and `blocker`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from tests.twins.script import ALLOCATION, Trait

ONE = "srun -N1 -n1"
SEVERAL = ("srun -N1 -n2", "srun -N2 -n2", "srun -N2 -n4")
ANY = (ONE, *SEVERAL)
ODD_PAYLOADS = ("long", "unfinished", "binary", "bar", "block")
CALLS = ("recv", "read", "epoll_wait", "sigtimedwait", "poll")
STATUS = '|| echo "status $?"'


@dataclass(frozen=True)
class Kind:
    name: str
    write: Callable[[Random, str], str]
    traits: Trait


KINDS: list[Kind] = []


def fragment(traits: Trait = Trait.NONE):
    def register(write: Callable[[Random, str], str]):
        KINDS.append(Kind(write.__name__, write, traits))
        return write

    return register


@fragment()
def one_task(r, f):
    return f"{ONE} {r.choice(['', '-l ', '-u '])}sh -c 'emit short; emit short stderr'"


@fragment()
def several_tasks(r, f):
    return f"{r.choice(SEVERAL)} {r.choice(['', '-l '])}emit short | sort"


@fragment(Trait.SLOW)
def foreseen_time_limit(r, f):
    return f"{ONE} -t1 sh -c 'for i in $(seq 56); do echo step $i/5000; sleep 0.25; done'"


@fragment()
def odd_lines(r, f):
    return f"{ONE} {r.choice(['', '-u '])}emit {r.choice(ODD_PAYLOADS)}; echo"


@fragment()
def labelled_long_line(r, f):
    return f"{ONE} -l sh -c 'emit long; sleep 0.2' >{f}"


@fragment(Trait.BATCH)
def own_output(r, f):
    return r.choice(["emit short", "emit short; echo warning >&2", "emit many"])


@fragment()
def output_files(r, f):
    files = r.choice([f"-o {f}.any.err", f"-o {f}.any -e {f}.any.err", f"--output={f}.any -e /dev/null"])
    return f"{r.choice(ANY)} {r.choice(['', '-l '])}{files} sh -c 'emit short; emit short stderr'"


@fragment()
def file_for_each_task(r, f):
    files = f"-o {f}.{r.choice(['%t', '%3t', '%n-%t'])} -e {f}.%t.err"
    task = f"emit {r.choice([*ODD_PAYLOADS, 'many'])}; emit short stderr"
    return f"{r.choice(SEVERAL[:2])} {files} sh -c '{task}'"


@fragment()
def open_mode(r, f):
    name, mode = r.choice([f"{f}.0.err", f"{f}.%t.err"]), r.choice(["append", "truncate"])
    before = f"seq 500 >{f}.0.err; chmod {r.choice(['600', '664'])} {f}.0.err"
    return f"{before}\n{ONE} --open-mode={mode} -o {name} emit short"


@fragment()
def umask(r, f):
    step = f"{ONE} -o {f}.{r.choice(['0', '%t'])}.err sh -c 'umask; touch {f}.made'"
    return f"(umask {r.choice(['000', '002', '007'])}; {step})"


@fragment()
def redirection(r, f):
    where = r.choice([f">{f} 2>{f}.err", f">>{f}.any.err 2>&1", ">/dev/null 2>&1", f"2>&1 >{f} | cat >&2"])
    return f"{ONE} sh -c 'emit short; emit short stderr' {where}"


@fragment()
def capture(r, f):
    return f'value=$({ONE} emit {r.choice(["short", "unfinished"])}); echo "got [$value]"'


@fragment()
def pipeline(r, f):
    reader = r.choice(["cksum", f"tee {f} | wc", "gzip | zcat | wc"])
    return f"{ONE} emit {r.choice(['many', 'binary'])} | {reader}"


@fragment()
def reader_leaves(r, f):
    return f"{ONE} sh -c 'emit short; sleep 0.3; emit short; touch {f}' 2>/dev/null | head -1 {STATUS}"


@fragment(Trait.SLOW)
def slow_reader(r, f):
    step = f"{ONE} sh -c 'emit many; emit many; exit {r.choice([0, 3])}'"
    return f"{step} | {{ sleep {r.choice([2, 5])}; cat >{f}; }} {STATUS}"


@fragment()
def piped_input(r, f):
    flags = r.choice(["", "-i 0 ", "-i all "])
    return f"seq {r.choice([3, 20000])} | {r.choice(ANY)} {flags}-l cksum | sort"


@fragment()
def input_file(r, f):
    step = r.choice([f"-i {f} cksum", f"cksum <{f}", "-i none cksum", "cksum <<END\nhere\nEND"])
    return f"seq 1000 >{f}\n{r.choice(ANY)} {step}"


@fragment()
def failing_task(r, f):
    end = r.choice(["exit 1", "exit 42", "kill -TERM $$", "kill -KILL $$"])
    return f"{r.choice(ANY)} sh -c '[ $SLURM_PROCID != 0 ] || {{ emit short; {end}; }}' {STATUS}"


@fragment(Trait.GAPS)
def missing_program(r, f):
    return f"{ONE} {r.choice(['./missing', '/etc/passwd'])} 2>/dev/null {STATUS}"


@fragment(Trait.GAPS)
def kill_on_bad_exit(r, f):
    task = f"if [ $SLURM_PROCID = 0 ]; then await {f}; echo bad; exit 7; fi; touch {f}; exec sleep 100"
    return f"{r.choice(SEVERAL[:2])} -K sh -c '{task}' 2>/dev/null || echo failed"


@fragment(Trait.BATCH)
def background_steps(r, f):
    steps = "".join(f"{ONE} --overlap emit {r.choice(['short', 'many'])} >{f}.{n} &\n" for n in range(2))
    return f"{steps}wait"


@fragment(Trait.BATCH)
def nested_step(r, f):
    return f"{ONE} sh -c 'echo outer; {ONE} --overlap emit short; echo outer again'"


@fragment(Trait.BATCH)
def steps_in_a_loop(r, f):
    return f"for n in 1 2 3; do {ONE} emit short; done"


@fragment(Trait.GAPS | Trait.PARENTLESS)
def multi_prog(r, f):
    parts = f"printf '0 emit {r.choice(['many', 'long', 'unfinished'])}\\n1 true\\n' >{f}.conf"
    return f"{parts}\n{r.choice(SEVERAL[:2])} --multi-prog {f}.conf >{f}"


@fragment(Trait.GAPS | Trait.PARENTLESS)
def bcast(r, f):
    program = f"printf '#!/bin/sh\\n[ $SLURM_PROCID = 1 ] || emit $1\\n' >{f}.sh; chmod +x {f}.sh"
    return f"{program}\nsrun -N1 -n2 --bcast=$PWD/{f}.copy ./{f}.sh {r.choice(['many', 'unfinished'])} >{f}"


@fragment(Trait.GAPS | Trait.PARENTLESS | Trait.PYXIS)
def container(r, f):
    image = f"--container-image={r.choice(['base', 'no-python'])} --container-mounts=$KIT:$KIT,$MEET:$MEET"
    task = f"[ $SLURM_PROCID != 0 ] || $KIT/emit {r.choice(['short', 'many', 'unfinished', 'long'])}"
    return f"{r.choice(ANY)} {image} /bin/sh -c '{task}' >{f}"


@fragment(Trait.GAPS | Trait.PARENTLESS)
def node_without_stepwire(r, f):
    task = f"[ $SLURM_PROCID = 0 ] || emit {r.choice(['short', 'many', 'unfinished'])}"
    return f"STEPWIRE_NODE_PYTHON=$KIT/first-node-python srun -N2 -n2 sh -c '{task}' >{f}"


@fragment(Trait.GAPS | Trait.PARENTLESS | Trait.SLOW)
def slow_reader_and_node_without_stepwire(r, f):
    task = "if [ $SLURM_PROCID = 0 ]; then seq 14000; else sleep 5; echo result 42; fi"
    step = f"STEPWIRE_NODE_PYTHON=$KIT/first-node-python srun -N2 -n2 sh -c '{task}'"
    return f"{step} | {{ read -r line; sleep 10; grep -c result; }} {STATUS}"


@fragment()
def signal_to_a_step(r, f):
    name = r.choice(["USR1", "USR2", "HUP"])
    # Slurm 22.05 may deliver a signal twice if it is sent to JOB.STEP.
    send = f"scancel -s {name} $SLURM_JOB_ID"
    # The last sleep would show a second signal.
    task = f'trap "echo got {name}; got=1" {name}; {send}; until [ $got ]; do sleep 0.1; done; sleep 0.3'
    return f"{ONE} sh -c '{task}' 2>/dev/null {STATUS}"


@fragment(Trait.BATCH | Trait.UNTRACEABLE)
def signal_to_the_script(r, f):
    trap = f"trap 'echo warned; : >{f}' USR1; scancel -b -s USR1 $SLURM_JOB_ID"
    return f"{trap}\nuntil [ -e {f} ]; do sleep 0.1; done"


@fragment(Trait.BATCH | Trait.UNTRACEABLE | Trait.GAPS)
def signal_to_srun(r, f):
    task = f'trap "echo saving; exit 5" USR1; touch {f}; while :; do sleep 0.1; done'
    return f"{ONE} sh -c '{task}' 2>/dev/null &\nawait {f}; kill -USR1 $!; wait $! {STATUS}"


@fragment(Trait.BASH)
def traps(r, f):
    name = r.choice(["EXIT", "ERR", "DEBUG"])
    return f"trap 'echo {name} $?' {name}\n{ONE} emit short\ntrap -p; echo $-; trap - DEBUG"


@fragment(Trait.BATCH | Trait.LAST | Trait.UNTRACEABLE)
def cancellation(r, f):
    return f"trap 'echo saved >{f}; exit 0' TERM\n{ONE} emit short\npause cancel & wait"


@fragment(Trait.LAST)
def ending(r, f):
    return r.choice(["exit 3", f"{ONE} sh -c 'exit 9'", f"exec {ONE} emit short", "false"])


@fragment(Trait.BATCH | Trait.FILE | Trait.LAST | Trait.UNTRACEABLE)
def resubmission(r, f):
    flags = f"{' '.join(ALLOCATION)} -d afterany:$SLURM_JOB_ID -o {f}.out -e {f}.any.err"
    return f"[ -e {f} ] || {{ touch {f}; sbatch {flags} {r.choice(['job.sh', '$0'])} >/dev/null; }}"


@fragment(Trait.BATCH | Trait.SLOW)
def child_outlives_its_parent(r, f):
    child = f"#!/bin/bash\nset -e\n{ONE} echo one\ntouch {f}\npause alone\n{ONE} echo two"
    submit = f"sbatch -N1 -n1 -w $SLURMD_NODENAME -o {f}.err >/dev/null"
    return f"{submit} <<END\n{child}\nEND\nawait {f}"


@fragment(Trait.COMPILED)
def blocking_call(r, f):
    return f"{ONE} blocker {r.choice(CALLS[:4])} why {STATUS}"


@fragment(Trait.COMPILED | Trait.QUIET | Trait.SLOW)
def quiet_blocking_call(r, f):
    return f"{r.choice([f'{ONE} ', ''])}blocker {r.choice(CALLS)} watchdog {STATUS}"


@fragment(Trait.QUIET | Trait.SLOW)
def quiet_job(r, f):
    task = "emit short; pause watchdog; emit short"
    return f"{r.choice(SEVERAL[:2])} sh -c '{task}' >{f}.any\n{ONE} emit short"


@fragment()
def sampled_family(r, f):
    """Long enough to have its pages, descriptors and folders read, and NVML's process beside it."""
    program = "import os, select; a = bytearray(9 << 20); c = os.fork(); select.epoll().poll(2.6)"
    program += '; c and print(os.wait()[1], sorted(os.listdir("/proc/self/fd")))'
    return f"{r.choice(['', 'CUDA_VISIBLE_DEVICES=0 '])}{ONE} python3 -c '{program}' {STATUS}"


@fragment(Trait.BASH | Trait.UNTRACEABLE)
def shell_loop(r, f):
    loop = r.choice(["x=$n", "[[ $n == *7 ]] || x=$((n * 2))", "printf -v x %05d $n"])
    return f"usage {f}; for ((n = 0; n < 15000; n++)); do {loop}; done; usage {f}"


@fragment()
def busy_task(r, f):
    work = r.choice(["emit many", "dd if=/dev/zero bs=64 count=2000 status=none"])
    return f"{ONE} sh -c 'usage {f}; {work}; usage {f}; true' | cksum"


@fragment()
def python_to_a_file(r, f):
    program = f"echo 'for n in range(5000): print(\"record\", n)' >{f}.py"
    work = f"usage {f}; python3 {f}.py {r.choice([f'>{f}', f'| cat >{f}'])}; usage {f}; true"
    in_the_script = f"\n{work.replace(f'usage {f}', f'usage {f}.script')}" if r.random() < 0.5 else ""
    return f"{program}\n{ONE} sh -c '{work}'{in_the_script}"


@fragment()
def python_to_the_output(r, f):
    child = "subprocess.run([sys.executable, '-c', 'print(1); print(2)'])"
    lines = ["import subprocess, sys", "for n in range(300): print('step', n)", "sys.stdout.flush()", child]
    program = "\n".join([f"cat >{f}.py <<END", *lines, "END"])
    return f"{program}\n{ONE} sh -c 'usage {f}.live; python3 {f}.py; usage {f}.live; true'"


@fragment()
def python_with_its_own_path(r, f):
    module = f"mkdir -p {f}; echo 'import sys; sys.site = \"mine\"' >{f}/sitecustomize.py"
    program = "import sys; print(sys.site, sys.path[1:])"
    return f"{module}\nPYTHONPATH=$PWD/{f} {r.choice([f'{ONE} ', ''])}python3 -B -c '{program}'"


@fragment(Trait.SLOW)
def waiting_python(r, f):
    program = 'import os; print("up", flush=True); os.system("pause why"); print("done")'
    return f"{ONE} python3 -c '{program}'"


@fragment(Trait.SLOW)
def rank_with_nccls_ras(r, f):
    return f"{ONE} ras-rank {STATUS}"


@fragment()
def environment(r, f):
    flags = r.choice(["", "-l ", "--export=ALL,EXTRA=1 "])
    return f"export ODD='two\n lines'; env -0 >{f}.env\n{ONE} {flags}sh -c 'env -0 >{f}.task.env'"


@fragment()
def process_state(r, f):
    status = 'grep -E "^(Umask|SigBlk|SigIgn|Cpus_allowed):" /proc/self/status'
    look = f"{status}; cat /proc/self/limits; ls /proc/self/fd; nice; pwd"
    return r.choice([look, f"{ONE} sh -c '{look}'"])


@fragment()
def both_streams_in_a_tasks_file(r, f):
    task = "for n in 1 2 3; do echo out $n; echo err $n >&2; done"
    return f"{r.choice(SEVERAL[:2])} -o {f}.%t.err sh -c '{task}'"


@fragment()
def output_by_its_name(r, f):
    return f"{ONE} sh -c 'echo one >/dev/stdout; echo two | tee /dev/stderr; exec >&- 2>&-; touch {f}'"


@fragment(Trait.GAPS)
def task_leaves_a_child(r, f):
    return f"{ONE} sh -c 'emit short; sleep 100 {r.choice(['', '>/dev/null 2>&1 '])}&'"


@fragment()
def srun_under_another_program(r, f):
    program = r.choice(["timeout 100", "env A=1", "nice", "echo | xargs", "setsid -w", "nohup"])
    return f"{program} {ONE} emit short"


@fragment()
def changed_surroundings(r, f):
    change = r.choice(
        [f"mkdir -p '{f} ü'; cd '{f} ü'", f"exec >{f} 2>{f}.err", "export TMPDIR=$PWD", "IFS=:"]
    )
    return f"({change}; {ONE} sh -c 'pwd; printf \"[%s]\" \"$@\"; echo' - '' 'a b' '*' -l)"


@fragment(Trait.SMALL_HOME | Trait.GAPS | Trait.SLOW | Trait.QUIET | Trait.BATCH)
def nearly_full_home(r, f):
    step = f"{ONE} head -c 7000000 /dev/urandom | wc -c"
    return f"{step}\npause watchdog\nhead -c 4000000 /dev/zero >~/checkpoint {STATUS}; wc -c <~/checkpoint"


@fragment()
def works_in_a_repository(r, f):
    """Our look at it takes no lock, refreshes no index and runs no filter."""
    git = "git -c user.name=a -c user.email=a@example.org"
    setup = "git init -q -b main; echo '* filter=note' >.git/info/attributes; echo 1 >fit.py; git add fit.py"
    note = f"git config filter.note.clean 'echo ran >>../{f}.filter; cat'"
    change = "echo 2 >fit.py; touch -d 2001-01-01 fit.py; cksum .git/index >.git/before"
    task = "sleep 0.5; cksum .git/index | cmp - .git/before; git config --remove-section filter.note"
    task += f"; for n in 1 2 3; do echo $n >>fit.py; {git} commit -qam $n; done; git log --format=%s"
    steps = f"{setup}; {git} commit -qm 0; {note}; {change}; {ONE} sh -c '{task}'"
    return f"mkdir {f}.repo; (cd {f}.repo; {steps}); rm -rf {f}.repo"


@fragment()
def falls_back_after_a_failed_step(r, f):
    return f"STEPWIRE_ON_FAILURE=cancel {ONE} sh -c 'exit 3' || {ONE} echo fell back"


@fragment()
def goes_on_beside_a_failed_task(r, f):
    task = "[ $SLURM_PROCID = 0 ] && exit 3; sleep 2; echo went on"
    return f"STEPWIRE_ON_FAILURE=cancel srun -N1 -n2 sh -c '{task}' 2>/dev/null {STATUS}"
