"""Other weights for a model, and a trainer's ways to send them."""

import shutil
from datetime import timedelta

from safetensors.torch import load_file, save, save_file


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def copy_with(folder, source, tensors):
    """A copy of the checkpoint in `source`, with these tensors in the place of its own."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    save_file(tensors_of(source) | tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def push(server, tensors, **options):
    return server.http.post("/update_weights_from_tensor", content=save(tensors), params=options)


def trainer_group(port, size, name):
    """Rank 0 of a group, made as slime and AReaL make theirs."""
    from torch.distributed import distributed_c10d as c10d

    timeout = timedelta(seconds=120)
    store, _, _ = next(c10d.rendezvous(f"tcp://127.0.0.1:{port}", 0, size, timeout=timeout))
    store = c10d.PrefixStore(name, store)
    group, _ = c10d._new_process_group_helper(size, 0, [], "gloo", store, name, timeout=timeout)
    return group
