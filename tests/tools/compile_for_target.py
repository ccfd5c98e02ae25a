"""Run by the interpreter that has a TPU or GPU compiler: compiles the search and scoring, and prints their text."""

import json
import sys

import jax
import numpy as np

import t2t_jax
from t2t_jax.decode import batching, queues, scoring
from t2t_jax.decode.compiling import Compiled
from t2t_jax.decode.network import Member, Network
from t2t_jax.decode.programs import Search
from t2t_jax.model.transformer import param_shapes
from t2t_jax.tools.plan.compile import settle_for_target
from t2t_jax.tools.plan.targets import GpuMachine, TpuSlice

name, *settings = sys.argv[1:]
mesh = (TpuSlice if name.startswith("v") else GpuMachine).parse(name).mesh()
config = settle_for_target(t2t_jax.load_config("base_ende", settings), mesh.devices[0])
model = t2t_jax.Transformer(config.model, config.vocab.size)
network = Network((Member(model, param_shapes(model)),), mesh)
requests = [batching.Request([5] * 20)] * 3000 * mesh.size
programs = {}
for label, kind in ("search", "exact"), ("fast search", "fast"):
    search = Search(config.replace({"decode.search": kind}).decode, 0)
    planner = queues.Planner(network, search, 0, queues.Capacity(mesh.size))
    [queue] = planner.queues({index: len(request.ids) for index, request in enumerate(requests)})
    launch = batching.Launch(planner, queue, requests)
    programs |= {label: launch.search, "encode": launch.encode}
tokens = t2t_jax.Tokens(*[jax.ShapeDtypeStruct((64, 16), np.int32)] * 3)
programs["score"] = Compiled(scoring.score_program, ("log_probs",), network, tokens, tokens)
print(json.dumps({label: program.executable().as_text() for label, program in programs.items()}))
