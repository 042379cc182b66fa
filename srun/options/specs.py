"""From options to the specs that the controller is sent."""

import os
from collections.abc import Mapping

from msgspec.structs import replace

from stepwire.daemons.local.environment import encoded
from stepwire.schemas import limits
from stepwire.schemas.errors import UsageError
from stepwire.schemas.specs import BatchSpec, FileRoute, Forwarding, JobSpec, Shape, StepSpec
from stepwire.srun.options import values
from stepwire.srun.options.guard import guard_of
from stepwire.srun.options.inheritance import option_variables
from stepwire.srun.options.multiprog import task_commands
from stepwire.srun.options.parsed import Options
from stepwire.srun.options.process import build_process, task_environment, work_dir
from stepwire.srun.options.script import split_words, wrap_script


def job_spec(
    options: Options,
    environ: Mapping[str, str],
    cwd: bytes,
    *,
    script: bytes | None = None,
    script_path: bytes = b"",
) -> JobSpec:
    """For sbatch, `script` is a cleaned script, or None with --wrap."""
    shape = _shape(options)
    batch = None
    if options.command == "sbatch":
        batch = _batch_spec(options, environ, cwd, script, script_path)
        default_name = b"wrap" if options.wrap is not None else script_path or b"sbatch"
    elif options.command == "srun":
        default_name = _command(options)[0]
        shape = _with_programs(options, shape, cwd)[0]
    else:
        default_name = b"interactive"
    return JobSpec(
        name=options.job_name or _name_of(default_name),
        kind=options.command,
        shape=shape,
        submit_dir=cwd,
        work_dir=work_dir(options, cwd),
        time_limit_seconds=options.time,
        warning=options.signal,
        dependencies=options.dependency.conditions,
        any_dependency=options.dependency.any_of,
        partition=options.partition,
        account=options.account,
        exports=_job_exports(options),
        batch=batch,
    )


def step_spec(options: Options, environ: Mapping[str, str], cwd: bytes, *, inside_job: bool) -> StepSpec:
    argv = _command(options)
    shape, task_argv = _with_programs(options, _shape(options), cwd)
    environment = task_environment(options, environ, new_job=not inside_job)
    environment |= encoded(options.exports)
    # Inside a job, SLURM_JOB_NAME is the job's name and not a wish for the step's.
    name = None if inside_job and "job_name" in options.inherited else options.job_name
    if name:
        environment[b"SLURM_JOB_NAME"] = name.encode()
    if prefix := _container_command(options, environ):
        environment = {key: value for key, value in environment.items() if not _is_container_flag(key)}
        environment |= encoded(options.container)
    if inside_job and not (shape.min_nodes or shape.ntasks or shape.nodelist):
        # As with --jobid from outside the job: all of its nodes.
        shape = replace(shape, max_nodes=limits.HOSTS)
    task_argv = {task: prefix + words for task, words in task_argv.items()}
    return StepSpec(
        name=name or _name_of(argv[0]),
        process=build_process(options, cwd, task_argv.get(0, prefix + argv), environment, task_argv),
        shape=shape,
        overlap=options.overlap,
        forwarding=forwarding(options, cwd),
        unbuffered=options.unbuffered,
        kill_on_bad_exit=options.kill_on_bad_exit,
        wait_seconds=options.wait_seconds or None,
        time_limit_seconds=options.time if inside_job else None,
        warn_silent_seconds=options.warn_silent,
        guard=guard_of(options),
        on_disconnect=options.on_disconnect or "detach",
        options=options.given,
    )


def forwarding(options: Options, cwd: bytes) -> Forwarding:
    """Relative globs start from the tasks' directory, whose own name is never read as a glob."""
    base = work_dir(options, cwd)
    for special in (b"[", b"*", b"?"):
        base = base.replace(special, b"[%s]" % special)
    globs = dict.fromkeys(os.path.join(base, glob) for glob in options.forward_files)
    return Forwarding(globs=tuple(globs), ray=options.forward_ray)


def _command(options: Options) -> tuple[bytes, ...]:
    if not options.argv:
        raise UsageError("no command given; put it after the options, as in `srun -n2 hostname`")
    return options.argv


def _name_of(path: bytes) -> str:
    return values.unicode_text(os.path.basename(path) or path)[: limits.NAME_CHARACTERS]


def _shape(options: Options) -> Shape:
    inherited = options.inherited
    fewest, most = options.nodes or (None, None)
    ntasks, per_node, nodelist = options.ntasks, options.ntasks_per_node, options.nodelist
    if per_node and "ntasks" in inherited and "ntasks_per_node" not in inherited:
        ntasks = None
    if "ntasks_per_node" in inherited and per_node and ntasks and most and ntasks > per_node * most:
        per_node = None
    if options.relative is not None and (nodelist or options.exclude):
        raise UsageError("--relative cannot be combined with --nodelist or --exclude; drop one")
    if options.relative and "nodes" in inherited and most:
        fewest = most = max(1, most - options.relative)
    if options.distribution == "arbitrary":
        if not nodelist or len(nodelist) < (ntasks or 0) and "ntasks" not in inherited:
            raise UsageError("--distribution=arbitrary needs a node for each task, from -w or SLURM_HOSTFILE")
        nodelist = nodelist if "ntasks" in inherited else nodelist[:ntasks]
        fewest, most, ntasks, per_node = None, None, len(nodelist), None
    else:
        nodelist = tuple(dict.fromkeys(nodelist))
    return Shape(
        min_nodes=fewest,
        max_nodes=most,
        ntasks=ntasks,
        ntasks_per_node=per_node,
        cpus_per_task=options.cpus_per_task,
        nodelist=nodelist,
        exclude=options.exclude,
        relative=options.relative if options.jobid else None,
        distribution=options.distribution,
        exclusive=options.exclusive,
        overcommit=options.overcommit,
    )


def _with_programs(options: Options, shape: Shape, cwd: bytes) -> tuple[Shape, dict[int, tuple[bytes, ...]]]:
    """With --multi-prog, each task's command, and a shape with exactly that many tasks."""
    if not options.multi_prog:
        return shape, {}
    ntasks = shape.ntasks
    if not ntasks and shape.ntasks_per_node:
        ntasks = shape.ntasks_per_node * (shape.min_nodes or len(shape.nodelist) or 1)
        if ntasks > limits.TASKS:
            raise UsageError(f"{ntasks} tasks are more than the limit of {limits.TASKS}; ask for fewer")
    commands = task_commands(values.read_file(os.path.join(cwd, options.argv[0])), ntasks, options.argv[1:])
    return replace(shape, ntasks=len(commands)), commands


def _container_command(options: Options, environ: Mapping[str, str]) -> tuple[bytes, ...]:
    if not options.container or environ.get("STEPWIRE_CONTAINERS") == "host":
        return ()
    try:
        words = split_words(environ.get("STEPWIRE_CONTAINER_COMMAND", ""))
    except UsageError as error:
        raise UsageError(f"STEPWIRE_CONTAINER_COMMAND: {error}") from None
    return tuple(map(os.fsencode, words))


def _is_container_flag(variable: bytes) -> bool:
    prefixes = (b"STEPWIRE_CONTAINER_", b"STEPWIRE_NO_CONTAINER_")
    return (variable + b"_").startswith(prefixes) and variable != b"STEPWIRE_CONTAINER_COMMAND"


def _job_exports(options: Options) -> dict[str, str]:
    exports = options.exports | {"SLURM_SUBMIT_HOST": values.unicode_text(os.uname().nodename)}
    if options.command != "srun":
        if options.distribution == "cyclic":
            exports["SLURM_DISTRIBUTION"] = "cyclic"
        if options.overcommit:
            exports["SLURM_OVERCOMMIT"] = "1"
    return exports


def _batch_spec(
    options: Options, environ: Mapping[str, str], cwd: bytes, script: bytes | None, script_path: bytes
) -> BatchSpec:
    if options.wrap is not None and options.argv:
        raise UsageError("--wrap takes the place of a script; give one or the other, and quote the command")
    if script is None:
        if options.wrap is None:
            raise UsageError("no batch script given; name a file, or use --wrap")
        script = wrap_script(options.wrap)
    if len(script) > limits.SCRIPT_BYTES:
        raise UsageError(
            f"the script is over {limits.SCRIPT_BYTES // limits.MIB} MiB; move its data to a file"
        )
    forwarded = forwarding(options, cwd)
    environment = task_environment(options, environ, new_job=True) | _for_inner_steps(options, forwarded)

    def route(pattern: bytes) -> FileRoute:
        return FileRoute(
            pattern=b"/dev/null" if pattern.lower() == b"none" else pattern,
            base=work_dir(options, cwd),
            append=options.open_mode == "append",
        )

    output = options.output or (b"slurm-%A_%a.out" if options.array.indexes else b"slurm-%j.out")
    return BatchSpec(
        script=script,
        script_path=os.path.join(cwd, script_path) if script_path else b"",
        process=build_process(options, cwd, options.argv[1:], environment),
        stdin=route(options.input) if options.input else None,
        stdout=route(output),
        stderr=route(options.error) if options.error and options.error != output else None,
        truncate_on_requeue=options.open_mode == "truncate",
        forwarding=forwarded,
        array=options.array.indexes,
        array_throttle=options.array.throttle,
        requeue=options.requeue,
        warn_silent_seconds=options.warn_silent,
        guard=guard_of(options),
        options=options.given,
    )


def _for_inner_steps(options: Options, forwarded: Forwarding) -> dict[bytes, bytes]:
    """Input variables by which sbatch's options reach the script's srun calls."""
    variables = {}
    if options.export:
        variables[b"SLURM_EXPORT_ENV"] = options.export
    if options.open_mode:
        variables[b"SLURM_OPEN_MODE"] = options.open_mode[0].encode()
    return variables | forwarding_variables(forwarded) | option_variables(options)


def forwarding_variables(forwarded: Forwarding) -> dict[bytes, bytes]:
    variables = {}
    if forwarded.ray:
        variables[b"STEPWIRE_FORWARD_RAY"] = b"1"
    if forwarded.globs:
        import json

        variables[b"STEPWIRE_FORWARD_FILES"] = json.dumps(
            [os.fsdecode(glob) for glob in forwarded.globs]
        ).encode()
    return variables
