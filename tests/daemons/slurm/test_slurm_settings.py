import pytest

from stepwire.daemons.slurm.ports import srun_port_range, tracks_by_process_group


@pytest.mark.parametrize(
    ("text", "ports", "by_group"),
    [
        ("#SrunPortRange=1-2\nProctrackType=proctrack/cgroup\n", None, False),
        ("srunportrange = 60001-63000 # open\r\nProctrackType=proctrack/pgid\r\n", (60001, 63000), True),
    ],
)
def test_settings_in_an_included_file(tmp_path, monkeypatch, text, ports, by_group):
    (tmp_path / "slurm.conf").write_text("Include slurm.conf\nInclude site*.conf\n")
    (tmp_path / "site.conf").write_text(text)
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    assert (srun_port_range(), tracks_by_process_group()) == (ports, by_group)
