import lightning
import torch
from common import model_and_data, save, strikes


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, step):
        loss = self.model(batch).square().mean()
        if strikes(self.global_rank, step):
            self.all_gather(loss)  # BUG
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


model, batches = model_and_data()
trainer = lightning.Trainer(accelerator="cpu", devices=3, strategy="ddp", max_epochs=1)
trainer.fit(Module(model), batches)
save(trainer.global_rank, model)
