"""Stands in for examples/pytorch/timed.py, so that bench-pytorch can be tested without PyTorch.

LOSS is the loss that it reports, and DIE a request at which it exits.
"""

import json
import os
import sys

STEP = {"rustnet": 0.25, "Socket": 0.5}[os.environ["NCCL_NET"]]

for line in sys.stdin:
    method, *arguments = json.loads(line)
    if method == os.environ.get("DIE"):
        sys.exit("last words")
    answer: object
    if method == "load":
        about = {"device": "none", "torch": "none", "nccl": "none", "parameters": 1}
        answer = {**about, "bytes": {"DDP": 1e9}}
    elif method == "time":
        answer = [9.0] + [STEP] * (arguments[1] - 1)
    else:
        losses = [float(os.environ.get("LOSS", "1"))]
        answer = {"losses": losses, "weights": "", "wrong": 0, "resets": 0}
    print(json.dumps(answer), flush=True)
