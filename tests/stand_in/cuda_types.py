"""The types that CUDA's kernels accept, by the table `op_db` with which torch tests itself.

Importing that table seeds torch and freezes its flags, so this file reads it as a script.
"""

import json
import subprocess
import sys
import unittest
import warnings
from functools import cache
from types import SimpleNamespace

NAMES_IN_TABLE = {
    "convolution": "conv2d",
    "embedding_bag_forward_only": "embedding_bag",
    "index": "getitem",
    "linalg_vector_norm": "linalg.vector_norm",
    "max_pool2d_with_indices": "max_pool2d",
    "upsample_bilinear2d": "upsample_bilinear",
    "upsample_nearest2d": "upsample_nearest",
}


def refused_types(launches) -> set[tuple[str, str]]:
    """Return the operators among the stand-in's `launches` whose first type CUDA lacks."""
    refused = set()
    for launch in launches:
        name, first = launch.name.strip("_"), launch.types.partition(" ")[0]
        accepted = _accepted().get(NAMES_IN_TABLE.get(name, name))
        if accepted and first and first not in accepted:
            refused.add((launch.name, first))
    return refused


@cache
def _accepted() -> dict[str, list[str]]:
    return json.loads(subprocess.check_output([sys.executable, __file__]).splitlines()[-1])


def main() -> None:
    warnings.simplefilter("ignore")
    import torch

    # The table's module imports this package, which only torch's test cases use.
    sys.modules.setdefault("expecttest", SimpleNamespace(TestCase=unittest.TestCase))
    from torch.testing._internal.common_methods_invocations import op_db

    accepted = {"cumsum": ["Bool"]}  # which is cast before the kernel sees it
    for operator in op_db:
        tensors = (torch.empty(0, dtype=dtype) for dtype in operator.dtypesIfCUDA)
        names = [tensor.type().removeprefix("torch.").removesuffix("Tensor") for tensor in tensors]
        name = operator.name.removeprefix("nn.functional.").strip("_")
        accepted.setdefault(name, []).extend(names)
    print(json.dumps(accepted))


if __name__ == "__main__":
    main()
