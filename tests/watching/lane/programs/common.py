"""What the training programs share. With the variable BUG, rank 1 makes a mistake in step 2."""

import json
import os
import time
from pathlib import Path

import torch

FOLDER = Path(os.environ["FOLDER"])


def model_and_data():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 1), torch.utils.data.DataLoader(torch.randn(48, 4), batch_size=4)


def strikes(rank, step):
    if (rank, step) != (1, 2) or not os.environ.get("BUG"):
        return False
    (FOLDER / "struck").write_text(str(time.time()))
    return True


def save(rank, model):
    weights = [each.tolist() for each in model.parameters()]
    (FOLDER / f"weights{rank}").write_text(json.dumps(weights))
