"""Knows nothing of requeues. In its first run it stands still at one step, until it has saved."""

import os
import time

import lightning
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def on_train_start(self):
        if self.global_step:
            print("resumed at step", self.global_step)

    def training_step(self, batch, _):
        if self.global_step == 3 and "SLURM_RESTART_COUNT" not in os.environ:
            print("waiting for the warning")
            while not os.path.exists("hpc_ckpt_1.ckpt"):
                time.sleep(0.1)
        elif "SLURM_RESTART_COUNT" not in os.environ and self.global_step > 3:
            time.sleep(1)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


trainer = lightning.Trainer(
    accelerator="cpu", devices=2, num_nodes=2, strategy="ddp", max_steps=100, logger=False
)
trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(4000, 2), batch_size=2))
