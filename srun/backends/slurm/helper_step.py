"""A second step that looks at tasks which have no publisher, from outside their containers.

It takes a step number from the job, so it is started only to forward files, or for `why` or `sattach`.
"""

import subprocess
from collections.abc import Mapping
from contextlib import suppress

from stepwire.daemons.slurm.link import LINK_VARIABLE, NodeLink, bootstrap, node_python, to_text
from stepwire.schemas.ids import StepKey
from stepwire.srun.site import require_real

_END_SECONDS = 5.0
TAKES_NOTHING = ("--overlap", "--cpus-per-task=1", "--mem=0", "--gres=none", "--cpu-bind=none", "--mpi=none")
_STEP_SETTINGS = ("SLURM_", "SRUN_", "PYXIS_", "_SLURM_SPANK_")
_CLUSTER_SETTINGS = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")


def without_step_settings(environ: Mapping[str, str]) -> dict[str, str]:
    return {
        name: text
        for name, text in environ.items()
        if name.startswith(_CLUSTER_SETTINGS) or not name.startswith(_STEP_SETTINGS)
    }


class HelperStep:
    def __init__(self, key: StepKey, nodes: list[str], link: NodeLink, environ: Mapping[str, str]) -> None:
        """`nodes` are in the order of the step's sources."""
        self._node_count = count = len(nodes)
        names = ",".join(nodes)
        place = [f"--jobid={key.job}", f"--nodelist={names}", f"--nodes={count}", f"--ntasks={count}"]
        manner = ["--job-name=stepwire", "--quiet", "--chdir=/", "--kill-on-bad-exit=0", "--wait=0"]
        program = [node_python(), "-E", "-c", bootstrap("stepwire.daemons.slurm.onlooker")]
        environment = without_step_settings(environ)
        self._process: subprocess.Popen[bytes] | None = None
        with suppress(OSError):
            self._process = subprocess.Popen(
                [require_real("srun"), *place, *TAKES_NOTHING, *manner, *program]
                + [str(key.job), str(key.step), str(key.attempt), names],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=environment | {LINK_VARIABLE: to_text(link)},
                start_new_session=True,
            )

    def finish(self) -> bool:
        """Once the tasks have ended. Returns whether every node has read its files to their end."""
        if self._process is None:
            return False
        try:
            reports = self._process.communicate(b"over\n", _END_SECONDS)[0]
        except subprocess.TimeoutExpired:
            self._process.terminate()
            return False
        return reports.count(b"complete\n") == self._node_count
