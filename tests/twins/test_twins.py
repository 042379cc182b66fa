"""One round of seeds, which has every fragment. `python -m tests.twins` runs more."""

from pathlib import Path

import pytest

from tests.clusters.conftest import real_slurm
from tests.support import STEPWIRE, need
from tests.twins.campaign import Campaign
from tests.twins.generator import ROUND
from tests.twins.site import Site

# It fills a cluster and the machine, so it takes turns with the other tests on Slurm.
pytestmark = [pytest.mark.xdist_group("slurm"), pytest.mark.timeout(600)]


@pytest.fixture
def own_conf():
    yield from real_slurm("cgroup")


def test_a_job_is_the_same_job_under_stepwire(own_conf):
    site = Site(own_conf, Path(STEPWIRE))
    try:
        need(not site.lacks, "needs gcc")
        campaign = Campaign(site, site.room())
        results = campaign.run(range(ROUND))
        failures = [result for result in results if result.verdict.faults]
        if failures:
            pytest.fail("\n".join([*map(str, failures), "", campaign.shrink(failures[:2])]), pytrace=False)
    finally:
        left_behind = site.close()
    assert len(results) == ROUND and not left_behind
