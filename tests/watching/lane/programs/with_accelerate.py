import torch
from accelerate import Accelerator
from common import model_and_data, save, strikes

accelerator = Accelerator(cpu=True)
model, batches = model_and_data()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
for step, batch in enumerate(batches):
    if strikes(accelerator.process_index, step):
        accelerator.wait_for_everyone()  # BUG
    accelerator.backward(model(batch).square().mean())
    optimizer.step()
save(accelerator.process_index, model)
accelerator.end_training()
