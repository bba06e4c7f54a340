import torch
import torch.distributed as dist

from .device_communicators.custom_all_reduce import CustomAllreduce

_TP = None


class GroupCoordinator:
    def __init__(self, group_name):
        self.cpu_group = dist.new_group(backend="gloo")
        self.world_size = self.cpu_group.size()
        self.ca_comm = CustomAllreduce(self.cpu_group, torch.device("cuda", dist.get_rank()))
