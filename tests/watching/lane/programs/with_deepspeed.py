import deepspeed
import torch
from common import model_and_data, save, strikes

deepspeed.init_distributed("gloo")
model, batches = model_and_data()
config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 1}}
optimizer = torch.optim.AdamW(model.parameters(), 0.1)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for step, batch in enumerate(batches):
    if strikes(engine.global_rank, step):
        deepspeed.comm.barrier()  # BUG
    engine.backward(engine(batch * engine.global_rank).square().mean())
    engine.step()
save(engine.global_rank, model)
