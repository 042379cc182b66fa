"""From what programs print to the right series: their steps, names, numbers and borders."""

import math
import random
import uuid

import pytest

STEPS = [10, 20, 30, 40]
LOSSES = [4.5, 3.25, 2.75, 1.5]
CURVE = [*zip(STEPS, LOSSES, strict=True)]
TRAINING = [f"step {step} loss={loss}" for step, loss in CURVE]
TIMINGS = "".join(f" - perf/timing_of_part_{n}:0.123456789" for n in range(99))


def loss_of(run):
    return run.series[run.loss]


def bar(done, total, title="", rate="2.00it/s", rest=""):
    return f"\r{title}{100 * done // total:3}%|██   | {done}/{total} [00:01<00:02, {rate}{rest}]"


def whole_bar(total, title=""):
    return "".join(bar(done, total, title, "90.00it/s") for done in range(total + 1))


@pytest.mark.parametrize(
    "line",
    [
        "step {step} loss={loss}",
        "{step} train {loss}",
        "[{step}] loss: {loss}",
        "step:{step}/500 train_loss:{loss} train_time:{step}ms",
        "iter {step}: loss {loss}, time 31.5ms, mfu 2.1%",
        "step {step:5d} | loss: {loss} | lr 3.0e-04 | norm: 1.5 | tok/sec: 9000.5",
        "Iteration {step}, loss = {loss}",
        "I0101 03:04:05.678 4242 solver.cpp:228] Iteration {step} (2.5 iter/s, 4s/10 iters), loss = {loss}",
        "INFO:tensorflow:loss = {loss}, step = {step} (0.5 sec)",
        "2030-01-02 03:04:05,678 - INFO - global_step: {step}, epoch: 0, loss: {loss}, loss_scale: 1024",
        " iteration {step:8d}/  500 | consumed samples: {step}0 | lm loss: {loss:E} | loss scale: 1.0 |",
        "01/02 03:04:05 - INFO - Iter(train) [{step:4d}/500]  eta: 0:01:02  loss_ce: 0.1  loss: {loss}",
        "eta: 1:02:03  iter: {step}  total_loss: {loss}  loss_cls: 0.2  loss_box_reg: 0.1  lr: 0.02",
        "| epoch   1 | {step:5d}/ 2983 batches | lr 20.00 | ms/batch 31.5 | loss {loss} | ppl 99.5",
        "epoch 001: {step:4d} / 900 loss={loss}, nll_loss=0.3, wps=9000, num_updates={step}, lr=0.1",
        '{{"step": {step}, "loss": {loss}, "lr": 0.001, "done": false}}',
        "{{'train/loss': {loss}, 'train/global_step': {step}}}",
        "{{'loss': {loss}, 'epoch': 0.1, 'iter': {step}}}",
        "(step={step:07d}) Train Loss: {loss}, Train Steps/Sec: 1.25",
        "Loss at step {step}: {loss}",
        "[step {step}] loss -> {loss}",
        "Average loss at step {step} : {loss}",
        "Training loss (for one batch) at step {step}: {loss}",
        "Cost after iteration {step}: {loss}",
        "After {step} training steps, loss on training batch is {loss}.",
        "Batch={step} samples=128 AvgCost={loss}",
        "\x1b[32mstep: {step}\x1b[0m \x1b[1mloss: {loss}\x1b[0m",
        "step {step} loss={loss}\r",
        "step {step} | 损失 loss：{loss}",
        "[rank0]: Step {step}: loss={loss} (avg 9.5)",
        "step={step} loss=np.float64({loss})",
        "step=np.int64({step}) loss=np.float32({loss})",
        "{{'step': tensor({step}), 'loss': tensor({loss}, device='cuda:0', grad_fn=<NllLossBackward0>)}}",
        "step {step} loss: Array({loss}, dtype=float32)",
        "step {step} loss: tf.Tensor({loss}, shape=(), dtype=float32)",
        "step {step} loss: <tf.Tensor: shape=(), dtype=float32, numpy={loss}>",
        "step {step} loss tensor([{loss}])",
        " ITER = {step:5d}  LOSS = {loss}D+00",
        "step {step} loss {loss}d0",
        "time: 1.5, batch: {step}, train loss: {loss}\ntime: 2.5, batch: {step}, dev loss: 9.5",
        "Config: {{'filter': 'wide', 'loss_w': 0.5}}, Step {step}, Train Loss: {loss}",
        pytest.param("step:{step}" + TIMINGS + " - actor/pg_loss:0.5 - actor/loss:{loss}", id="long"),
        "[E 0 | it {step}] loss {{total {loss}, last 0.5, nll_pos 0.25}}",
        "step {step}, the loss is: {loss}",
        "{{'step': {step}.0, 'loss': {loss}}}",
        "Step {step} Loss: {loss}  Rc Loss: 0.5  Triplet Loss: 0.027",
        "Step {step} Rc Loss: 0.5  Triplet Loss: 0.027  Total Loss: {loss}",
        "step {step} best_loss=0.1 val_loss=0.2 loss={loss}",
        "step {step}: train loss {loss}, val loss 9.5",
        "step {step} train: loss {loss} acc 0.5 | val: loss 9.5 acc 0.1",
    ],
)
def test_a_loss_has_its_steps(read, line):
    series = loss_of(read(line.format(step=step, loss=loss) for step, loss in CURVE))
    assert (series.axis, series.points, series.warnings) == ("step", CURVE, [])


@pytest.mark.parametrize(
    "line",
    [
        "Epoch {n} Loss {loss} Penalty 0.125",
        "Epoch [{n}/90], Loss: {loss}",
        "Epoch {n}/90\nloss: {loss}",
        "Epoch {n}/90\n----------\ntrain Loss: {loss} Acc: 0.5\nval Loss: 9.5 Acc: 0.25",
        "Epoch {n} trained with loss: {loss}.\nEpoch {n} evaluated with loss: 9.5, dice: 0.1.",
        "Epoch {n} fitted with loss: {loss}\nEpoch {n} checked with loss: 9.5",
        "Epoch {n} Test samples=9 loss=9.5\nEpoch {n} samples=90 loss={loss}",
        "====> Epoch: {n} Average loss: {loss}\n====> Test set loss: 9.5",
        "Loss after epoch {n}: {loss}",
        "epoch  loss  val_loss\n{n}  {loss}  9.5",
    ],
)
def test_a_loss_has_its_epochs(read, line):
    series = loss_of(read(line.format(n=n, loss=loss) for n, loss in enumerate(LOSSES, 1)))
    assert (series.axis, series.points) == ("epoch", [*enumerate(LOSSES, 1)])


@pytest.mark.parametrize(
    "text, step",
    [
        ("7k", 7000),
        ("7.5K", 7500),
        ("1.2M", 1_200_000),
        ("12,000", 12_000),
        ("12_000", 12_000),
        ("1e4", 10_000),
    ],
)
def test_large_steps(read, text, step):
    assert loss_of(read(["step 1 loss=2", f"step {text} loss=1"])).points == [(1, 2), (step, 1)]


@pytest.mark.parametrize(
    "text, value",
    [
        ("3.8D-01", 0.38),
        ("-1.547", -1.547),
        ("−1.5", -1.5),
        (".5", 0.5),
        ("4,25", 4.25),
        ("0,001", 0.001),
        ("12,000", 12000),
        ("torch.tensor(0.5)", 0.5),
        ("np.longdouble('0.5')", 0.5),
        ("1,234.5", 1234.5),
    ],
)
def test_forms_of_a_value(read, text, value):
    assert loss_of(read([f"step 1 loss= {text} lr=1"])).points == [(1, value)]


@pytest.mark.parametrize("form", ["={!r}", ": {:9.3f} |", " {:.4e},", "': {:g}, '"])
def test_numbers_of_ever_new_widths_keep_all_digits_and_their_names(read, form):
    rng, lines, expected = random.Random(0), [], {}
    for step in range(1, 600):
        lines.append(f"2030-01-02 03:04:05 step {step}")
        for name in ("loss", "kl", f"top{step % 2 * 4 + 1}", "reward", "norm", "lr", "ppl"):
            text = form.format(math.inf if step == 500 else rng.choice([-1, 1]) * rng.lognormvariate(0, 2))
            lines[-1] += f" {name}{text}"
            expected.setdefault(name, []).append((step, float(text.strip("=:|,' "))))
    found = {name: sorted(each.points + each.not_finite) for name, each in read(lines).series.items()}
    assert found == expected


def test_hashes_do_not_part_a_loop(read):
    rng = random.Random(0)
    ids = [(uuid.UUID(int=rng.getrandbits(128)), f"a{rng.getrandbits(40):010x}1") for _ in range(300)]
    run = read(f"[{one}] {other} step {n} loss={n}.5" for n, (one, other) in enumerate(ids))
    assert loss_of(run).points == [(n, n + 0.5) for n in range(300)] and [*run.series] == ["loss"]


def test_long_names(read):
    line = "iteration 1/5 | elapsed time per iteration (ms): 6.5 | lm loss: 3.5 |"
    line += " number of nan iterations: 0 |"
    assert {name: each.last for name, each in read([line]).series.items()} == {
        "lm_loss": 3.5,
        "elapsed_time_per_iteration_ms": 6.5,
        "number_of_nan_iterations": 0,
    }


def test_the_terms_of_a_loss_stay_apart(read):
    run = read(f"Iter {n} Loss: -1.{n}  Rc Loss: 0.{n}  Triplet Loss: 0.02{n}" for n in range(1, 5))
    assert run.loss == "loss"
    assert {name: each.last for name, each in run.series.items()} == {
        "loss": -1.4,
        "rc_loss": 0.4,
        "triplet_loss": 0.024,
    }


def test_loops_that_use_one_name_stay_apart_and_say_so(read):
    pairs = (
        f"critic step {n} loss=0.{n}\nactor step {step} loss={loss}"
        for n, (step, loss) in enumerate(CURVE[1:], 1)
    )
    run = read(["actor step 10 loss=4.5", *pairs])
    assert run.series["loss"].points == CURVE
    assert run.series["loss_2"].points == [(1, 0.1), (2, 0.2), (3, 0.3)]
    assert "loss_2" in run.series["loss"].warnings[0]


@pytest.mark.parametrize("word", ["Validation", "[eval]", "Test:", "valid |", "Evaluating"])
def test_an_evaluation_has_its_own_steps(read, word):
    evaluation = [f"{word} step {n}/9 loss=9.{n}" for n in range(1, 10)]
    run = read([*TRAINING[:2], *evaluation, *TRAINING[2:], *evaluation])
    assert (loss_of(run).points, loss_of(run).warnings, run.position.step) == (CURVE, [], 40)


JUNK = {
    "arguments": "Namespace(lr=0.1, loss=3, max_steps=900, step=7)",
    "json": '{\n  "loss": 0.5,\n  "step": 900,\n  "dropout": 0.1\n}',
    "yaml": "train:\n  lr: 0.1\n  step: 900\n  loss_weight: 0.5\n  dropout: 0.1",
    "dots": "  lr .......... 0.1\n  train_iters .......... 900",
    "one line": "config: lr=0.1, batch_size=32, log_step=900, epochs=10, loss_scale=128",
    "dictionary": "{'lr': 0.1, 'step': 900, 'amp': True, 'optimizer': 'adam', 'resume': None, 'gamma': 0.5}",
    "scheduler": "StepLR(step_size=900, gamma=0.1)\nAdam (\n    lr: 0.001\n    eps: 1e-08\n)",
    "model": "  (drop): Dropout(p=0.1, inplace=False)\n  (fc): Linear(in_features=9, out_features=2)",
    "command": "+ python train.py --step 900 --loss 0.5 lr=0.1",
    "traceback": 'Traceback (most recent call last):\n  File "t.py", line 9, in step\n'
    "    loss = 0.5 * f(step=900)\nValueError: step 900: loss=7.5 is too large",
    "plain frame": '  File "t.py", line 9, in main\n    loss = 0.5 * f(step=900)',
    "ranks' traceback": '[rank1]:   File "t.py", line 9, in step\n[rank1]:     loss = 0.5 * f(step=900)',
    "boxed traceback": "│ /a/t.py:9 in main │\n"
    "│ ❱  9 │   loss = 0.5 * f(step=900) │\n│   10 │   step = 900 │",
    "warning": "/a/t.py:9: UserWarning: step 900 is odd\n  loss = 0.5 * f(step=900)",
    "cancelled": "slurmstepd: error: *** STEP 1107317.0 ON n1 CANCELLED AT 2030-01-02T03:04:05 ***",
    "cancelled, bare": "STEP 1107317.0 CANCELLED",
    "aborted": "srun: Job step aborted: Waiting up to 32 seconds for job step 900 to finish.",
    "killed": "[2030-01-02T03:04:05.678] error: Detected 1 oom_kill event in StepId=1107317.0.",
    "nccl": "[rank1]:[E102 ProcessGroupNCCL.cpp:616] timeout: WorkNCCL(SeqNum=900, Timeout(ms)=600000)",
}


@pytest.mark.parametrize("junk", JUNK.values(), ids=JUNK)
def test_junk_is_left_out(read, junk):
    run = read([junk, junk, *TRAINING, junk])
    assert (loss_of(run).points, loss_of(run).warnings) == (CURVE, [])
    assert ([*run.series], run.position.step) == (["loss"], 40)


@pytest.mark.parametrize("junk", JUNK.values(), ids=JUNK)
def test_junk_alone_is_no_curve(read, junk):
    run = read([junk] * 3)
    assert not any(each.is_curve for each in run.series.values()) and run.position.step is None


@pytest.mark.parametrize("steps, ranks", [(20_000, 1), (150_000, 1), (9000, 4)])
def test_thinning_keeps_spikes_and_the_first_nan(read, steps, ranks):
    odd = {1234: 50, 1237: -7, steps - 777: 90}
    losses = [odd.get(n, 3 - n / steps) if n < steps - 101 else math.nan for n in range(steps)]
    run = read(f"{rank}: step {n} loss={loss:.4f}" for n, loss in enumerate(losses) for rank in range(ranks))
    series = run.series["loss"]
    assert odd.items() <= set(series.points) and len(series.points) < 3000 and series.count == steps
    assert series.not_finite[0][0] == steps - 101
    assert run.remarks == [
        f"loss became nan at step {steps - 101}",
        f"loss spiked to 90 at step {steps - 777}, the highest of 2",
    ]


def test_a_rank_that_got_one_line_further_does_not_coarsen_the_curve(read):
    lines = [f"{rank}: step {n} loss={rank}.{n:03}" for n in range(900) for rank in range(8)]
    assert loss_of(read([*lines, "5: step 900 loss=5.9"])).points == [(n, n / 1000) for n in range(900)]


def trainers_output(before="", after_loading="\n"):
    """As Hugging Face's Trainer prints it, with an evaluation every 40 steps."""
    text = before + after_loading + bar(0, 120)
    for step in range(1, 121):
        text += bar(step, 120)
        wipe, again = f"\r{' ' * 40}\r", f"\n{bar(step, 120)}"
        if step % 10 == 0:
            text += f"{wipe}{{'loss': {step / 100}, 'epoch': {step / 60:.2f}}}{again}"
        if step % 40 == 0:
            text += "\n" + "".join(bar(n, 17, rate="90.00it/s") + "\x1b[A\n" for n in range(18))
            text += f"{wipe}{{'eval_loss': {step / 10}, 'epoch': {step / 60:.2f}}}{again}"
    return text.encode()


@pytest.mark.parametrize(
    "before",
    [
        "",
        whole_bar(2, "Loading checkpoint shards: "),
        whole_bar(900, "Map: "),
        whole_bar(500),
        bar(3, 900, "Fetching: "),
    ],
    ids=["none", "shards", "map", "untitled", "unfinished"],
)
def test_a_trainers_records_have_the_steps_of_its_own_bar(read, before):
    run = read(trainers_output(before))
    assert run.series["loss"].points == [(step, step / 100) for step in range(10, 121, 10)]
    assert run.series["eval_loss"].points == [(40, 4), (80, 8), (120, 12)]
    assert {rate for _, rate in run.series["rate"].points} == {2}
    assert (run.position.step, run.position.total) == (120, 120)


def test_records_without_a_bar_run_over_epochs(read):
    records = [f"{{'loss': {loss}, 'epoch': {step / 100}}}" for step, loss in CURVE]
    series = loss_of(read([whole_bar(2, "Loading checkpoint shards: "), *records]))
    assert (series.axis, series.points) == ("epoch", [(step / 100, loss) for step, loss in CURVE])


def test_a_bar_that_has_ended_is_not_the_runs_step(read):
    assert read([whole_bar(30), *TRAINING]).position.step == 40
    records = [f"{{'loss': {loss}, 'epoch': {step / 100}}}" for step, loss in CURVE]
    assert read([*records, whole_bar(2, "Writing model shards: ")]).position.step is None


def test_steps_that_are_guessed_or_unknown_say_so(read):
    lent = loss_of(read(f"{bar(step, 50)}\nloss={loss}" for step, loss in CURVE))
    assert lent.points == CURVE and "guessed" in lent.warnings[0]
    unknown = loss_of(read([whole_bar(2), *(f"loss={loss}" for loss in LOSSES)]))
    assert unknown.axis == "sample" and "not known" in unknown.warnings[0]


@pytest.mark.parametrize(
    "line, first",
    [
        ("Epoch [{epoch}][{step}/40] Loss {loss}", 0),
        ("Epoch: {epoch}/3, Step: {step}/40, Loss: {loss}", 1),
        ("[{epoch}/3][{step}/40] Loss_D: {loss}", 0),
        ("Train Epoch: {epoch} [{step}/40 (9%)]\tLoss: {loss}", 1),
        ("Epoch {epoch}: 9%|█ | {step}/40 [00:01<00:02, 2.00it/s, loss={loss}]", 0),
        ("Epoch {epoch}/3\n{step}/40 [==>...] - ETA: 3s - loss: {loss}", 1),
    ],
)
def test_epochs_join(read, line, first):
    lines = (line.format(epoch=first + n, step=step, loss=loss) for n in range(3) for step, loss in CURVE)
    series = loss_of(read(lines))
    assert series.points == [(40 * n + step, loss) for n in range(3) for step, loss in CURVE]
    assert [(each.x, each.kind, each.number) for each in series.borders] == [
        (40, "epoch", first + 1),
        (80, "epoch", first + 2),
    ]
    assert not series.warnings


@pytest.mark.parametrize(
    "line, first",
    [
        ("epoch {epoch} step {step} loss {loss}", 0),
        ("step {step} loss {loss}", 0),
        ("epoch {epoch} step {step}/40 loss {loss}", 7),
    ],
)
def test_epochs_of_unknown_length_or_start_say_so(read, line, first):
    lines = (
        line.format(epoch=first + n, step=step, loss=loss / 4**n) for n in range(3) for step, loss in CURVE
    )
    series = loss_of(read(lines))
    assert [x - series.points[0][0] for x, _ in series.points] == [*range(0, 120, 10)]
    assert series.warnings and len(series.borders) == 2


def test_a_bar_that_gets_its_title_late_lacks_no_epoch(read):
    states = [bar(step, 40, "Epoch 0: ", rest=f", loss={loss}") for step, loss in CURVE]
    assert loss_of(read([bar(0, 40) + "".join(states)])).points == CURVE


def test_a_bar_that_counts_past_its_total_stays_one_loop(read):
    def state(epoch, step):
        count = f"9%|█ | {step}/3" if step <= 3 else f"{step}it"
        return f"Epoch {epoch}: {count} [00:01, 2.00it/s, loss={epoch}.{step}]"

    series = loss_of(read(state(epoch, step) for epoch in (1, 2) for step in range(1, 6)))
    assert series.points == [*enumerate([1.1, 1.2, 1.3, 1.4, 1.5, 2.1, 2.2, 2.3, 2.4, 2.5], 1)]


def test_a_block_of_lines_has_the_step_of_its_heading(read):
    block = "fit.train:990 INFO [step={}/99]\n    train/CrossEntropyLoss={}\ntrain: 417"
    run = read(block.format(*each) for each in CURVE)
    assert loss_of(run).points == CURVE and [*run.series] == [run.loss]


def test_steps_that_go_on_through_epochs_stay_so_after_a_restart(read):
    places = [(1, 10), (2, 20), (3, 30), (4, 40), (5, 30), (6, 40), (7, 50)]
    series = loss_of(read(f"epoch {epoch} step {step} loss={epoch}.5" for epoch, step in places))
    assert series.points == [(10, 1.5), (20, 2.5), (30, 5.5), (40, 6.5), (50, 7.5)]


def test_lines_that_follow_a_bar_have_its_last_step_too(read):
    assert loss_of(read(f"{bar(step, 40)}loss={loss}" for step, loss in CURVE)).points == CURVE


def test_a_resumed_run_replaces_the_steps_that_it_does_again(read):
    series = loss_of(read([*TRAINING, "step 30 loss=2", "step 40 loss=1", "step 50 loss=0.5"]))
    assert series.points == [*CURVE[:2], (30, 2), (40, 1), (50, 0.5)]
    assert [(each.x, each.kind) for each in series.borders] == [(30, "restart")]
    assert "done again from step 30" in series.warnings[0]


def test_a_nan_that_a_resumed_run_has_overcome_is_no_divergence(read):
    run = read([*TRAINING, "step 50 loss=nan", "step 40 loss=1", "step 50 loss=0.5"])
    assert not run.remarks and not loss_of(run).not_finite


def test_ranks_that_share_a_file_do_not_make_a_zigzag_in_silence(read):
    series = loss_of(read(f"step {step} loss={loss + rank}" for step, loss in CURVE for rank in range(4)))
    assert "several ranks" in series.warnings[0]
    named = read(f"rank {rank} step {step} loss={loss + rank}" for step, loss in CURVE for rank in range(4))
    assert loss_of(named).points == CURVE


def test_lightnings_lone_last_state_gives_a_hint(read):
    last = "Epoch 2/2  ━━━━━━━━━━━━━━━━ 20/20 0:00:01 • 0:00:00 9.00it/s v_num: 0.000 train_loss: 2.620"
    assert "metrics.csv" in read(["TPU available: False, using: 0 TPU cores", last]).warnings[0]


def test_a_whole_number_behind_a_name_and_a_spike(read):
    lines = [
        f"step {n} | loss {41.5 if n == 60 else 2 - n / 100} | grad_norm {901 if n == 60 else 1}"
        for n in range(100)
    ]
    run = read(lines)
    assert (60, 901) in run.series["grad_norm"].points
    assert [*run.remarks] == ["loss spiked to 41.5 at step 60"]
    assert not read([f"step {n} loss={(0.01, 0.5)[n % 7 == 0]}" for n in range(100)]).remarks


def test_the_position_has_the_epoch_if_steps_start_again(read):
    run = read(
        f"Epoch {epoch}/20 step {step}/50 loss=0.{step}" for epoch in (1, 2) for step in range(10, 60, 10)
    )
    assert run.position.words(running=True)[:2] == ["epoch 2", "step 50/50"]
    assert read(TRAINING).position.epoch is None
