"""`stepwire report`: what its page says, and what it keeps."""

import re

from tests.srun.report.pages import plots, section, text_of


def test_a_large_log_file_of_markup_stays_small_and_says_so(fabric):
    ranks = (f"{rank:4}: {n} {'&' * 200}\n" for n in range(60) for rank in range(1024))
    (fabric.cwd / "big.out").write_text("".join(ranks))
    page = fabric.run("report", "big.out", "-o", "-").stdout
    assert len(page) < 10_000_000 and page.count(b'<details class="log">') == 1024
    assert len(page) > 9_000_000 and b"from the middle of 1024 logs" in page and b"59 &amp;" in page
    assert fabric.run("report", "big.out", "-o", "big.out", check=False).returncode


def test_a_log_file_has_a_timeline_in_the_order_of_its_lines(fabric):
    lines = (
        f"{rank}: step {n} loss=0.5\n"
        for n in range(1000, 3000)
        for rank in range(2)
        if rank == 0 or n < 2000
    )
    (fabric.cwd / "run.out").write_text("".join(lines))
    page = fabric.out("report", "run.out", "-o", "-")
    [(left, width)] = re.findall(r'<rect x="([\d.]+)" width="([\d.]+)"[^>]* class="silent"', page)
    assert 78 <= float(left) <= 82 and float(left) + float(width) == 120 and "last line" in page
    assert "it/s" not in page and "rate" not in fabric.out("metrics", "run.out")


def test_files_share_a_scale_and_show_where_their_errors_are(fabric):
    (fabric.cwd / "logs").mkdir()
    (fabric.cwd / "logs/long").write_text("a line of 20 bytes.\n" * 1200)
    (fabric.cwd / "logs/short").write_text("a line of 20 bytes.\n" * 599 + "KeyError: a bad one\n")

    def boxes(kind, *files):
        page = fabric.out("report", *files, "-o", "-")
        assert "<summary>short " in page
        found = re.findall(rf'<rect x="([\d.]+)" width="([\d.]+)"[^>]* class="{kind}"', page)
        return [round((float(left) + float(width)) / 10) for left, width in found]

    assert boxes("wrote", "logs/long", "logs/short") == [12, 6]
    assert boxes("erred", "logs/long", "logs/short") == [6]
    assert boxes("erred", "logs/short") == [12]


def test_among_many_ranks_the_one_that_diverges_is_told(fabric):
    lines = [f"{rank:2}: step {n} loss=0.{n} {'.' * 1000}\n" for n in range(160) for rank in range(64)]
    (fabric.cwd / "run.out").write_text("".join(lines) + "63: step 160 loss=nan\n")
    page = fabric.out("report", "run.out", "-o", "-")
    assert "<li>loss became nan at step 160</li>" in page.partition("<h2>Progress</h2>")[2]


def test_a_place_that_cannot_be_written_is_named(fabric):
    (fabric.cwd / "run.out").write_text("ready\n")
    for path in (".", "missing/run.html", "/dev/full"):
        refused = fabric.run("report", "run.out", "-o", path, check=False)
        assert refused.returncode == 1
        assert re.fullmatch(rf".*cannot write {path} .*: give -o another path\n", refused.stderr.decode())


def test_an_array_has_a_curve_for_each_job(fabric):
    fabric.run("sbatch", "--wait", "-a", "1-2", "-Jsweep", "--wrap", "seq 9 | sed 's/.*/step & loss=0.&/'")
    page = fabric.out("report", "1001", "-o", "-")
    assert "Array 1001" in page and [each["xs"] for each in plots(page)["loss"]] == [[*range(1, 10)]] * 2


def test_an_array_with_one_value_for_each_job_has_bars_and_blames_all_that_failed(fabric):
    script = "echo loss=0.$SLURM_ARRAY_TASK_ID; [ $SLURM_ARRAY_TASK_ID = 2 ]"
    fabric.run("sbatch", "--wait", "-a", "1,2,4", "--wrap", script, check=False)
    page = fabric.out("report", "1001", "-o", "-")
    assert re.findall(r'width="([\d.]+)"[^>]* class="bar"', page) == ["30.00", "60.00", "120.00"]
    assert re.findall('class="blamed">([^<]+)', page) == ["1001_1", "1001_4"]


def page_of(fabric, **files):
    for name, text in files.items():
        (fabric.cwd / name).write_text(text)
    return fabric.out("report", *files, "-o", "-")


def test_a_short_log_is_whole_and_a_long_one_gets_the_rest_of_the_page(fabric):
    long = "".join(f"0: line {n} {'.' * 200}\n" for n in range(60_000))
    short = "".join(f"1: row {n} {'.' * 200}\n" for n in range(5000))
    page = page_of(fabric, log=short + long)
    assert 9_300_000 < len(page) < 10_000_000 and page.count("row ") >= 5000
    assert "from the middle of 1 log" in text_of(page).partition("Not searched: ")[2]
    for number, line in re.findall(r'<pre data-line="(\d+)"[^>]*>line (\d+)', page):
        assert int(number) == int(line) + 1
    assert "Not searched" not in page_of(fabric, log=short)


def test_errors_and_quoted_lines_are_kept_from_the_middle_of_long_logs(fabric):
    def line(rank, step):
        said = f"{rank}: step {step} loss={'nan' if step >= 21_000 else 0.5} {'.' * 100}\n"
        if (rank, step) == (2, 15_000):
            said += f"{rank}: OSError: No space left on device, token=hf_{'a' * 30}\n"
        return said

    page = page_of(fabric, log="".join(line(rank, step) for step in range(40_000) for rank in range(4)))
    logs = section(page, "Logs")
    assert "left out" in logs and "step 18000 " not in logs and "hf_a" not in page
    assert re.search(r"step 14990 .*<b>OSError: No space.*step 15010 ", logs, re.DOTALL)
    assert re.search(r'step 20990 .*<b id="blamed-1">step 21000 loss=nan', logs, re.DOTALL)


def test_the_last_words_of_a_rank_survive_a_flood_on_its_other_stream(fabric):
    script = "echo 'giving up on shard 7' >&2; sleep 0.2; seq -f '%0200g' 30000"
    fabric.run("srun", "sh", "-c", f"seq -f '%0200g' 30000; sleep 0.2; {script}; exit 3", check=False)
    logs = section(fabric.out("report", "-o", "-"), "Logs")
    assert "left out" in logs and "giving up on shard 7" in logs


def test_trainers_files_have_curves_and_no_verdict(fabric):
    for version, loss in enumerate((0.25, 0.5)):
        (folder := fabric.cwd / f"lightning_logs/version_{version}").mkdir(parents=True)
        (folder / "metrics.csv").write_text(f"epoch,step,train_loss\n0,49,1.5\n0,99,{loss}\n")
    page = fabric.out("report", "lightning_logs/", "-o", "-")
    assert [each["ys"] for each in plots(page)["train_loss"]] == [[1.5, 0.25], [1.5, 0.5]]
    assert "version_1/metrics.csv" in section(page, "Members")
    assert "verdict" not in page.partition("<main>")[2] and "<h2>Logs" not in page
    (fabric.cwd / "run.out").write_text("Traceback (most recent call last):\nKeyError: 'labels'\n")
    page = fabric.out("report", folder / "metrics.csv", "run.out", "-o", "-")
    assert "KeyError" in page and "0,49" not in page and plots(page)["train_loss"][0]["xs"] == [49, 99]
    assert "./run.out" not in page
    (folder / "metrics.csv").write_text("epoch,step\n")
    refused = fabric.run("report", folder / "metrics.csv", check=False)
    assert refused.returncode == 1 and b"there is nothing to plot" in refused.stderr
