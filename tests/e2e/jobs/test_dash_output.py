def test_a_dash_names_the_terminal_and_no_file(cluster):
    done = cluster.run("srun", "-o", "-", "-e", "-", "sh", "-c", "echo out; echo error >&2")
    assert (done.stdout, done.stderr) == (b"out\n", b"error\n") and not (cluster.cwd / "-").exists()
