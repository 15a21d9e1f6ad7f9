"""Programs that find their peers from Slurm's variables. Usage: peers.py torch|lightning|jax.

Each process adds up the ranks of all, and prints "rank R of N on HOST, sum S".
"""

import os
import sys


def tell(rank, size, total):
    os.write(1, f"rank {rank} of {size} on {os.uname().nodename}, sum {int(total)}\n".encode())


def with_torch():
    """torch.distributed reads none of Slurm's names itself, so this does what job scripts do."""
    import torch
    import torch.distributed as dist

    first = os.environ["CRANE_STEP_NODELIST"].split(";")[0]
    rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    dist.init_process_group("gloo", f"tcp://{first}:29500", rank=rank, world_size=size)
    dist.all_reduce(total := torch.tensor(rank))
    tell(dist.get_rank(), dist.get_world_size(), total)
    dist.destroy_process_group()


def with_lightning():
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def on_train_end(self):
            tell(self.global_rank, self.trainer.world_size, self.all_gather(self.global_rank).sum())

    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(
        accelerator="cpu", strategy="ddp", num_nodes=2, devices=2, max_steps=2, **quiet
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(16, 1)))


def with_jax():
    import jax
    from jax.experimental.multihost_utils import process_allgather

    jax.distributed.initialize()
    tell(jax.process_index(), jax.process_count(), process_allgather(jax.process_index()).sum())


if __name__ == "__main__":
    globals()[f"with_{sys.argv[1]}"]()
