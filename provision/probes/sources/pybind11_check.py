"""Runs the pybind11 probe: `pybind11_check.py MODULE DEVICE`."""

import importlib.util
import sys

if __name__ == "__main__":
    path, device = sys.argv[1:]
    spec = importlib.util.spec_from_file_location("pybind11_probe", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    product_on = module.product_on
    if device != "--load":
        product = product_on(int(device), 6, 7)
        if product != 42:
            sys.exit(f"wrong value: the product is {product}, not 42")
