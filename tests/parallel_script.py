"""Under torchrun: train examples/train_parallel.py with and without the line, and print how each rank has fared."""

import dataclasses
import json
import os
import sys
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import flatstep
from flatten.jobs.gpu import nccl_variables

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import train_parallel as example

os.environ.update(nccl_variables(os.environ, one_card=True))
options = example.parse()
mesh, report = example.start(options), {}


def train(name, prepare, steps, load=None):
    training = example.Training(options, mesh, prepare)
    if load:
        training.load(load)
    for _ in range(steps):
        training.step()
    counts = example.of_all_ranks(dataclasses.asdict(flatstep.counts(training.model)))
    report[name] = {"checksum": training.checksum(), "counts": counts}
    return training


plain, attached = (train(*each, options.steps) for each in (("plain", lambda _: None), ("attached", flatstep.attach)))
if options.save:
    dcp.save(attached.state(), checkpoint_id=options.save)
    train("resumed", flatstep.attach, 4, options.save)
    for _ in range(4):
        plain.step()
    report["uninterrupted"] = {"checksum": plain.checksum()}
if dist.get_rank() == 0:
    print("report", json.dumps(report))
example.finish()
