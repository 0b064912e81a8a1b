"""Runs the torch probe: `torch_op_check.py LIBRARY DEVICE`. Its kernel must agree with torch's own, and the CPU's."""

import sys

if __name__ == "__main__":
    import torch

    path, device = sys.argv[1:]
    torch.ops.load_library(path)
    square_ = torch.ops.provision.square_
    if device != "--load":
        on_cpu = torch.arange(64.0)
        values = on_cpu.to(f"cuda:{device}")
        by_torch = values * values
        square_(values)
        for whose, squares in (("the op's", values), ("torch's", by_torch)):
            if not torch.equal(squares.cpu(), on_cpu * on_cpu):
                sys.exit(f"wrong value: {whose} squares differ from the CPU's")
