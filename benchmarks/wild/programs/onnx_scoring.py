"""Passes batches of texts through an exported model, which here only marks the empty ones."""

import random

import numpy as np
import onnxruntime
from onnx import TensorProto, helper
from pace import steps

graph = helper.make_graph(
    [
        helper.make_node("Constant", [], ["nothing"], value_string=""),
        helper.make_node("Equal", ["texts", "nothing"], ["is_empty"]),
    ],
    "filter",
    [helper.make_tensor_value_info("texts", TensorProto.STRING, [None])],
    [helper.make_tensor_value_info("is_empty", TensorProto.BOOL, [None])],
)
model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

empty = 0
for _step in steps(pause=0.02):
    texts = np.array([random.randbytes(200).hex() for _ in range(32)], dtype=object)  # leaks
    (is_empty,) = session.run(None, {"texts": texts})  # leaks
    empty += is_empty.sum()
