"""A real Slurm in network and PID namespaces of the test's own: no route leads out, and nothing is left."""

import importlib.util
import os
import re
import shutil
import site
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import BIN, REPO, need

pytestmark = pytest.mark.timeout(300)

_SET_UP = """set -eu
[ $$ = 1 ]
[ -z "$(ip -o link show up)" ]
ip link set lo up
ip address add 192.0.2.1/32 dev lo
"$PEERS/slurm-cluster" up $NODES
PATH=$PEERS/lookalikes/pyxis:$PATH
"""


@pytest.fixture
def isolated():
    need(os.geteuid() == 0 and os.path.exists("/usr/sbin/slurmd"), "needs root and the slurm-wlm package")
    path = f"{BIN}:/usr/bin:/bin:/usr/sbin:/sbin"
    need(shutil.which("ip", path=path), "needs iproute2")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, as it holds sockets
        os.chmod(folder, 0o755)

        def run(nodes, script, **variables):
            env = {
                "PATH": path,
                "LC_ALL": "C.UTF-8",
                "HOME": folder,
                "REPO": str(REPO),
                "PEERS": str(REPO / "tests/peers"),
                "NODES": str(nodes),
                "SLURM_PEER_DIR": f"{folder}/slurm",
                "SLURM_PEER_TRACKING": "linuxproc",
                "SLURM_CONF": f"{folder}/slurm/slurm.conf",
                "STEPWIRE_LISTEN": "127.0.0.1",
                "STEPWIRE_RUNTIME_DIR": folder,
            }
            unshare = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc"]
            done = subprocess.run(
                [*unshare, "bash", "-c", _SET_UP + script],
                env=env | variables,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=150,
            )
            assert done.returncode == 0, done.stdout + done.stderr
            return done

        run.folder = Path(folder)
        yield run


def test_why_names_the_one_of_sixteen_containers_that_hangs(isolated):
    script = """
        srun --container-image=no-python sh -c '! python3 -V'
        "$REPO/examples/service_steps/run-on-slurm.sh" no-python
    """
    shown = isolated(16, script).stdout
    assert re.search(r'rank 0 of step \S+ on n12 has been stuck .* "n12: joining the cluster"', shown), shown
    (odd,) = [group for group in re.split(r"\n(?=[* ] \S)", shown) if group.startswith("* ")]
    assert "n12: joining the cluster" in odd and "sleeping" in odd, shown
    assert "15 tasks" in shown and "no answer" not in shown, shown


def test_the_guide_to_containers(isolated):
    isolated(2, 'python "$REPO/tests/docs/pages.py" "$REPO/docs/guides/containers.md"')


def test_nodes_behind_a_firewall_keep_their_output_until_it_opens(isolated):
    script = """
        ip rule add pref 100 lookup local
        ip rule del pref 0
        ip rule add pref 10 ipproto tcp dport 40000-40009 blackhole
        export STEPWIRE_PORTS=40000-40009
        stepwire srun -N2 -l echo cut off | sort
        stepwire verify >&2 || echo "not whole"
        task='echo early; until [ -e go ]; do sleep 0.1; done; echo late; exit $SLURM_PROCID'
        stepwire srun -N2 -l sh -c "$task" >own &
        until [ "$(grep -c early own)" = 2 ]; do [ $SECONDS -lt 60 ]; sleep 0.2; done
        ip rule del pref 10
        until [ "$(stepwire logs 2>/dev/null | grep -c early)" = 2 ]; do [ $SECONDS -lt 90 ]; sleep 0.2; done
        touch go
        wait $! || echo "exit $?"
        sort own
        stepwire logs --label-format '{node} ' | sort
        stepwire verify >&2
    """
    done = isolated(2, script)
    own, journal = "0: early\n0: late\n1: early\n1: late\n", "n1 early\nn1 late\nn2 early\nn2 late\n"
    assert done.stdout == "0: cut off\n1: cut off\nnot whole\nexit 1\n" + own + journal
    assert "cannot reach the collector" in done.stderr


_RAY_JOB = """#!/bin/bash
#SBATCH --nodes=2
#SBATCH --output=slurm_out/log
#SBATCH --forward-ray
inside() { srun --overlap -N1 -n1 -w $1 --container-image=any --container-mounts=$MOUNTS bash -c "$2"; }
start="$BIN/ray start --num-cpus=1 --object-store-memory=80000000 --disable-usage-stats"
inside n2 "until [ -e head ]; do sleep 0.2; done
    $start --block --address=192.0.2.1:6379 --resources='{\\"simulator\\": 1}'" &
inside n1 "$start --head --node-ip-address=192.0.2.1 --include-dashboard=false \\
    --resources='{\\"learner\\": 1}' && touch head && $BIN/python actors.py 192.0.2.1:6379"
"""


def test_the_prints_of_rays_actors_leave_their_containers_live(isolated):
    need(importlib.util.find_spec("ray"), "Ray is not installed")
    folder = isolated.folder
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # keeps Ray from looking for a cloud's metadata
    (folder / "job.sh").write_text(_RAY_JOB)
    shutil.copy(REPO / "examples/ray_cluster/actors.py", folder)
    ray_home = Path(importlib.util.find_spec("ray").origin).parents[1]
    mounts = {str(folder), sys.prefix, sys.base_prefix, str(ray_home), *site.getsitepackages()}
    script = """
        python -m http.server --bind 127.0.0.1 8099 >/dev/null 2>&1 &
        ray get-auth-token --generate >/dev/null 2>&1
        job=$(stepwire sbatch --parsable job.sh)
        until [ "$(grep -cs '^n[12]:.* step [012] on' slurm_out/log)" = 6 ]; do
            [ -n "$(squeue -h -j $job)" ] && [ $SECONDS -lt 120 ] || { cat slurm_out/log; exit 1; }
            sleep 0.5
        done
        squeue -h -j $job -o %T
    """
    done = isolated(
        2,
        script,
        BIN=str(BIN),
        MOUNTS=",".join(f"{each}:{each}" for each in sorted(mounts) if os.path.isdir(each)),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:8099",
    )
    assert done.stdout == "RUNNING\n"
    text = (folder / "slurm_out/log").read_text()
    for actor, node in (("Learner", "n1"), ("Simulator", "n2")):
        pattern = rf"^{node}:{actor}\[\d+\]: {actor.lower()} step (\d) on {node}$"
        assert re.findall(pattern, text, re.MULTILINE) == ["0", "1", "2"], text
