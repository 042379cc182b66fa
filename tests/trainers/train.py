"""A tiny model under a real trainer. It requeues its job once, between two checkpoints, and resumes."""

import glob
import os
import signal
import sys

import torch

IS_FIRST_ATTEMPT = not os.environ.get("SLURM_RESTART_COUNT")
TOKENS = torch.randint(0, 8, (96, 8), generator=torch.Generator().manual_seed(0)).cumsum(1) % 32


def requeue_at(step, now):
    if IS_FIRST_ATTEMPT and now == step:
        os.system("scontrol requeue $SLURM_JOB_ID")
        signal.pause()


def hugging_face(**options):
    import transformers

    class Requeue(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            requeue_at(32, state.global_step)

    config = transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained("model")
    rows = [{"input_ids": each, "labels": each} for each in TOKENS]
    arguments = transformers.TrainingArguments(
        "out",
        num_train_epochs=3,
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        logging_steps=5,
        eval_strategy="steps",
        eval_steps=10,
        save_steps=20,
        report_to="tensorboard",
        use_cpu=True,
        **options,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows[:80], eval_dataset=rows[80:], callbacks=[Requeue()]
    )
    trainer.train(resume_from_checkpoint=not IS_FIRST_ATTEMPT)


def lightning(*, tqdm=False, csv=False):
    import lightning.pytorch as pl

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Embedding(32, 16), torch.nn.Linear(16, 32))

        def logged_loss(self, name, batch):
            loss = torch.nn.functional.cross_entropy(self.net(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
            self.log(name, loss, prog_bar=True)
            return loss

        def training_step(self, batch, _):
            requeue_at(32, self.global_step)
            return self.logged_loss("train_loss", batch)

        def validation_step(self, batch, _):
            self.logged_loss("val_loss", batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-2)

    trainer = pl.Trainer(
        max_epochs=3,
        accelerator="cpu",
        log_every_n_steps=5,
        logger=pl.loggers.CSVLogger(".") if csv else True,
        callbacks=[pl.callbacks.TQDMProgressBar()] if tqdm else [],
    )
    loaders = (torch.utils.data.DataLoader(each, batch_size=4) for each in (TOKENS[:80], TOKENS[80:]))
    checkpoints = glob.glob("lightning_logs/*/checkpoints/*.ckpt")
    trainer.fit(Model(), *loaders, ckpt_path=next(iter(checkpoints), None))


RUNS = {
    "trainer": hugging_face,
    "trainer-without-bars": lambda: hugging_face(disable_tqdm=True),
    "lightning": lightning,
    "lightning-tqdm-csv": lambda: lightning(tqdm=True, csv=True),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    RUNS[sys.argv[1]]()
