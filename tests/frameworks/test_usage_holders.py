"""Which names `watch.usage()` gives to the memory of libraries that keep it in native code."""

from tests.core.test_usage_holders import Rows


def test_arrows_buffers_belong_to_their_table_or_frame():
    rows = Rows("""
        import pandas as pd, pyarrow as pa
        texts = pd.Series(["x" * 92] * 300_000, dtype="string[pyarrow]")
        table = pa.table({"label": pa.repeat(1.5, 3 * MIB)})
        frame = pd.DataFrame(np.ones((250_000, 10)))
        first_rows = frame.iloc[:100]
        ask()
    """)
    rows.check("texts", 28.6, "one Series")
    rows.check("table", 24, "one Table")
    rows.check("frame", 19)  # and not a block within it, though its slice shares that


def test_a_model_its_optimizer_and_a_retained_graph_are_told_apart():
    rows = Rows("""
        import torch
        class Network(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layer, self.history = torch.nn.Linear(1024, 2048), [ones(2) for _ in range(10)]
        model = Network()
        optimizer = torch.optim.Adam(model.parameters())
        model.layer(torch.ones(1, 1024)).sum().backward()
        optimizer.step()
        losses = [torch.ones(MIB, requires_grad=True).tanh().sum() for _ in range(4)]
        ask()
    """)
    rows.check("model", 16)  # with its gradients
    rows.check("model.history", 20)
    rows.check("optimizer.state", 16)
    rows.check("losses", 32, "one list of 4 Tensor, with the autograd graph behind it")
    assert not [it for it in rows.by_holder if str(it).startswith("native memory")]


def test_a_deep_or_wide_graph_goes_to_its_loss_whatever_stale_pointers_lead_into_it():
    rows = Rows("""
        import ctypes, torch
        layers = [it for _ in range(40) for it in (torch.nn.Linear(64, 64), torch.nn.Tanh())]
        model = torch.nn.Sequential(*layers)
        del layers
        bystander = ctypes.c_void_p()
        middle = model[:40](torch.ones(4096, 64))
        bystander.value = ctypes.c_void_p.from_address(id(middle.grad_fn) + 16).value
        deep = model[40:](middle).sum()
        del middle
        wide = torch.stack([model[:2](torch.ones(100, 64)).sum() for _ in range(1000)])
        ask()
    """)
    rows.check("deep", 41, tolerance=0.03)  # the input, and what each of 40 layers made of it
    rows.check("wide", 54)  # 49 of data, and the nodes


def test_tensorflows_data_goes_to_its_tensor_or_its_model():
    rows = Rows("""
        import os
        os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"  # with it, tensors are parts of larger blocks
        import keras, tensorflow as tf
        network = keras.Sequential([keras.Input((2048,)), keras.layers.Dense(4096)])
        constant = tf.ones((10, MIB))
        ask()
    """)
    rows.check("network", 32)
    rows.check("constant", 40)
