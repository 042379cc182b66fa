"""Which differences in usage are worth a row."""

from stepwire.schemas.usage import GpuPoint, GpuSeries, NodeUsage, RankPoint, RankSeries
from stepwire.srun.comparison.usage import figures, notable
from stepwire.srun.usage.history import StepUsage, add_node


def run(mib=1000, cores=1.0, gpu_mib=8192, gpu_use=0.9, ms=60_000):
    rank = RankSeries(task=0, peak_kib=mib * 1024, points=[RankPoint(ms, cpu_ms=int(cores * ms))])
    points = [GpuPoint(0), GpuPoint(ms, gpu_mib * 1024, int(gpu_use * ms))]
    usage = NodeUsage(ranks=[rank], gpus=[GpuSeries(index=0, tells_use=True, points=points)])
    add_node(step := StepUsage(), "n1", 0, usage)
    return figures([StepUsage(), step])


def test_large_differences_are_shown():
    found = notable(run(), run(mib=2048, cores=3.5, gpu_mib=20480, gpu_use=0.4))
    assert [(each.before, each.after) for each in found] == [
        ("1000.0 MiB", "2.0 GiB"),
        ("1.0", "3.5"),
        ("8.0 GiB", "20.0 GiB"),
        ("90%", "40%"),
    ]


def test_small_ones_and_the_means_of_a_brief_run_are_not():
    assert not [*notable(run(), run(mib=1100, cores=1.1, gpu_use=0.85))]
    assert not [*notable(run(mib=5, cores=0.01), run(mib=20, cores=0.1))]
    assert not [*notable(run(), run(cores=4, gpu_use=0, ms=1000)), *notable(run(), figures([]))]
