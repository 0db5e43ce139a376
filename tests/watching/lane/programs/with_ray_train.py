import ray.train.torch
import torch
import torch.distributed as dist
from common import FOLDER, model_and_data, save, strikes


def train():
    rank = ray.train.get_context().get_world_rank()
    model, batches = model_and_data()
    wrapped = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, batch in enumerate(batches):
        if strikes(rank, step):
            dist.barrier()  # BUG
        wrapped(batch * rank).square().mean().backward()
        optimizer.step()
    save(rank, model)


ray.init(num_cpus=4, include_dashboard=False, object_store_memory=100 << 20)
ray.train.torch.TorchTrainer(
    train,
    scaling_config=ray.train.ScalingConfig(num_workers=3),
    run_config=ray.train.RunConfig(storage_path=str(FOLDER)),
).fit()
