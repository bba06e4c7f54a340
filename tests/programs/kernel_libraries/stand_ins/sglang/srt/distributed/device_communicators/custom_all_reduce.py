"""A release whose parameters the hooks don't know."""


class CustomAllreduce:
    def all_reduce(self, *tensors):
        return tensors
