import torch
from ranks import Team


class CustomAllreduce:
    def __init__(self, group, device, max_size=8192):
        self.group, self.device, self.max_size = group, device, max_size
        self.disabled = group.size() == 1
        self.team = Team(group.rank(), group.size())
        # Gets the tensors that the kernel can't take.
        self.fallback = None

    def custom_all_reduce(self, tensor):
        return None if self.disabled or tensor.nbytes >= self.max_size else self.all_reduce(tensor)

    def all_reduce(self, inp):
        if self.fallback:
            return self.fallback(inp)
        if not inp.is_contiguous():
            raise RuntimeError("inp must be contiguous")
        self.team.meet()
        return torch.empty_like(inp)

    def custom_all_gather(self, inp):
        if inp.nbytes >= self.max_size:
            return None
        self.team.meet()
        return inp
