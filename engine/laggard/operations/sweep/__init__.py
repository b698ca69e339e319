"""Sustained tests of nodes, through torch.distributed."""
