"""Reports, hooks and removed steps on a real Slurm."""

import pytest

from tests.sending import check_removed_steps, check_what_is_sent_on

pytestmark = pytest.mark.xdist_group("slurm")


def test_nothing_private_is_sent_on(cluster):
    check_what_is_sent_on(cluster)


def test_removed_steps_are_announced(cluster):
    check_removed_steps(cluster)
