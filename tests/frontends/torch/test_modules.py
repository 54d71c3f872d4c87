"""PyTorch modules, against PyTorch."""

import collections
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

import motune
from motune.cli import app
from motune.frontends.onnx.rules.table import RULES
from motune.frontends.torch.likely import likely_inputs
from motune.ir.sizes import Size

torch = pytest.importorskip("torch")
nn = torch.nn
Pair = collections.namedtuple("Pair", "scores absent")


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 64))
        self.last = nn.Linear(64, 8)

    def forward(self, x, *, mask=None, scale=1.0):
        hidden = self.body(x if mask is None else x * mask)
        if len(x) > 6:
            hidden = -hidden
        if len(x) == 1:
            hidden = hidden + 1
        return {"pair": Pair(self.last(hidden) * scale, None), "hidden": hidden}


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def rows(count, seed=0):
    return torch.randn(count, 32, generator=torch.Generator().manual_seed(seed + count))


def assert_close(ours, module, *args, **kwargs):
    with torch.no_grad():
        expected = module(*args, **kwargs)
    torch.testing.assert_close(ours, expected, rtol=0, atol=5e-3)


@pytest.fixture(scope="module")
def head():
    torch.manual_seed(0)
    return Head().eval()


@pytest.fixture(scope="module")
def tuned(head):
    return motune.tune(head, [(rows(3),), (rows(4),)], 1e-3, pin={"body": "int16", "*.2": "fp32"}, threads=1)


def test_the_result_is_the_modules_own_nest(head, tuned):
    result = tuned(x=rows(5))
    assert type(result["pair"]) is Pair
    assert result["pair"].absent is None
    assert_close(result, head, rows(5))
    assert tuned.report.speedup_over == "original"


class Gated(nn.Linear):
    def forward(self, x, extra):
        return super().forward(x * extra["gates"][0]) * extra["scale"]


def test_nested_arguments_are_keyed_by_their_paths_on_the_command_line(tmp_path):
    module, x, gate = Gated(32, 8).eval(), rows(4), rows(4, seed=1)
    compiled = motune.compile(module, (x, {"gates": [gate], "scale": 2}), threads=1)
    assert_close(compiled(gate, extra := {"gates": [x + 1], "scale": 2}), module, gate, extra)
    compiled.save(saved := tmp_path / "gated.motune")
    np.savez(sample := tmp_path / "in.npz", **{"x": gate.numpy(), "extra['gates'][0]": (x + 1).numpy()})
    result = CliRunner().invoke(app, ["run", str(saved), "--input", str(sample), "-o", str(tmp_path / "out.npz")])
    assert result.exit_code == 0, result.output
    assert_close(torch.from_numpy(np.load(tmp_path / "out.npz")["result"]), module, gate, extra)


def test_sites_have_module_paths_that_pins_match(tuned):
    levels = {site.code.split()[1]: site.level for site in tuned.report.sites}
    assert levels.keys() == {"body.0", "body.2", "last"}
    assert (levels["body.0"], levels["body.2"]) == ("int16", "fp32")


@pytest.mark.parametrize("count", [2, 6, 7, 1, 20])
def test_a_branch_on_a_size_is_followed(head, tuned, count):
    assert_close(tuned(rows(count)), head, rows(count))


def test_other_keywords_and_static_values_are_followed(head, tuned):
    x = rows(3)
    assert_close(tuned(x, scale=0.5, mask=x), head, x, mask=x, scale=0.5)
    assert_close(tuned(x, mask=rows(3, 1), scale=0.5), head, x, mask=rows(3, 1), scale=0.5)


def test_a_saved_module_runs_without_pytorch(head, tuned, tmp_path):
    tuned(rows(5))
    tuned.save(tmp_path / "head.motune")
    np.savez(tmp_path / "in.npz", x=rows(5).numpy())
    script = (
        "import sys; sys.modules['onnx'] = None; import motune, numpy as np\n"
        "np.save('out.npy', motune.load('head.motune')(**np.load('in.npz'))['pair'].scores)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert np.array_equal(np.load(tmp_path / "out.npy"), tuned(rows(5))["pair"].scores.numpy())
    loaded = motune.load(tmp_path / "head.motune")
    assert torch.equal(loaded(rows(3))["hidden"], tuned(rows(3))["hidden"])
    with pytest.raises(motune.MotuneError, match="before you save it"):
        loaded(rows(3), scale=3.0)


def test_the_command_line_runs_a_saved_module(tuned, tmp_path):
    tuned(rows(5))
    tuned.save(tmp_path / "head.motune")
    np.savez(tmp_path / "in.npz", x=rows(5).numpy())
    command = [sys.executable, "-m", "motune", "run", "head.motune", "--input", "in.npz", "-o", "out.npz"]
    subprocess.run(command, cwd=tmp_path, check=True)
    hidden = tuned(rows(5))["hidden"].numpy()
    assert any(np.array_equal(each, hidden) for each in np.load(tmp_path / "out.npz").values())


def test_an_exported_program_compiles_pickles_and_exports(head, tmp_path):
    exported = torch.export.export(head.body, (rows(4),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    compiled = motune.compile(exported, (rows(4),), threads=1, dynamic={"input": {0: "batch"}})
    assert_close(compiled(rows(9)), head.body, rows(9))
    assert compiled.export(tmp_path / "body.ll", "llvm").stat().st_size


def test_a_pickled_module_still_takes_new_sizes(head):
    copy = pickle.loads(pickle.dumps(motune.compile(head.last, (torch.ones(2, 64),), threads=1)))
    assert_close(copy(torch.ones(5, 64)), head.last, torch.ones(5, 64))


def test_changed_weights_never_mix_with_the_old():
    layer = nn.Linear(32, 4).eval()
    compiled = motune.compile(layer, (rows(3),), threads=1)
    layer.weight.data *= 2
    with pytest.raises(motune.MotuneError, match="its weights changed"):
        compiled(rows(1))


def test_a_tensor_that_needs_gradients_is_taken_only_without_them(head, tuned):
    x = rows(3).requires_grad_()
    with pytest.raises(motune.MotuneError, match=r"argument x needs gradients.*no_grad"):
        tuned(x)
    with torch.no_grad():
        assert_close(tuned(x), head, x)


def test_a_pattern_that_matches_nothing_lists_some_paths(head):
    with pytest.raises(motune.MotuneError, match="matches no site; the first sites are in 0, 2"):
        motune.tune(head.body, [(rows(3),)], 1e-3, pin={"encoder.*": "fp32"})


def counting():
    calls = []
    return Lambda(lambda x: x * (calls.append(1) or len(calls))).eval()


@pytest.mark.parametrize(
    ("module", "argument", "message"),
    [
        (nn.Linear(32, 2), rows(2), r"training mode; call \.eval"),
        (nn.Linear(32, 2, device="meta").eval(), rows(2), r"weight is on meta; call \.cpu"),
        (nn.Linear(32, 2).eval(), rows(2).to("meta"), r"input is on meta; pass \.cpu"),
        (nn.Linear(32, 2).eval(), rows(2).bfloat16(), r"bfloat16.*\.float"),
        (nn.Linear(32, 2).eval(), object(), "is of type object"),
        (nn.Linear(3, 2).eval(), rows(2), "raises RuntimeError on these arguments"),
        (Lambda(lambda x: x if x.sum() > 0 else -x).eval(), rows(2), r"does not export .*Rewrite that part"),
        (Lambda(lambda x: x.add_(1)).eval(), rows(2), "changes an argument in place"),
        (Lambda(lambda x: (x + 1, 3)).eval(), rows(2), "returns a int"),
        (counting(), rows(2), "its export differs from it"),
    ],
)
def test_what_cannot_be_compiled_names_the_way_out(module, argument, message):
    with pytest.raises(motune.MotuneError, match=message):
        motune.compile(module, (argument,))


def test_a_long_recurrence_is_checked_and_takes_other_lengths():
    lstm = nn.LSTM(32, 16, batch_first=True, bidirectional=True).eval()
    compiled = motune.compile(lstm, (rows(600)[None],), threads=1)
    assert_close(compiled(rows(7)[None]), lstm, rows(7)[None])
    assert len(compiled._program.exports) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if len(x) % 2 else x + 1,
        lambda x: x.T * 2 if x.shape[0] == x.shape[1] else x + 1,
        lambda x: x * 2 if x.shape[0] ** 0.5 > 2.1 else x + 1,
        lambda x: x[: int(x.shape[0] * 0.7)].sum(0) / x.shape[0],
        lambda x: sum(row * index for index, row in enumerate(x)),
    ],
    ids=["parity", "square", "root", "share", "iteration"],
)
def test_an_export_is_used_only_at_sizes_that_it_holds_for(function):
    module = Lambda(function).eval()
    compiled = motune.compile(module, (rows(4)[:, :5],), threads=1)
    for count in (6, 5, 4):
        assert_close(compiled(rows(count)[:, :5]), module, rows(count)[:, :5])


def reloaded(program, folder):
    program.save(folder / "module.motune")
    return motune.load(folder / "module.motune")


@pytest.mark.parametrize(("seen", "count"), [((4, 2), 1), ((4,), 1), ((1,), 5)])
def test_a_loaded_module_takes_a_batch_of_one_and_larger_ones(head, tmp_path, seen, count):
    module = nn.Sequential(head.body, Lambda(lambda x: x + 1 if x.shape[0] == 1 else x)).eval()
    tuned = motune.tune(module, [(rows(n),) for n in seen], 1e-3, pin={"*": "int16"}, threads=1)
    assert_close(reloaded(tuned, tmp_path)(rows(count)), module, rows(count))
    reloaded(tuned, tmp_path)
    assert len(tuned._program.exports) == 2


def test_axes_that_were_always_equal_change_together():
    example, (n, m) = [np.arange(6).reshape(3, 2), np.ones((3, 2)), np.ones(5)], map(Size.named, "nm")
    found = [*likely_inputs(example, [(4, 2, 4, 2, 5), (n, 2, m, 2, 5)])]
    assert {tuple(x.shape for x in each) for each in found} == {((1, 2), (1, 2), (5,))}
    assert found[0][0].tolist() == [[0, 1]]


class Masked(nn.Module):
    def forward(self, x, mask):
        return (x * mask[..., None]).sum(1) + (x.shape[1] == 1)


def test_a_loaded_module_takes_one_for_each_size_that_varies(tmp_path):
    def call(batch, length):
        return rows(batch * length).reshape(batch, length, 32), rows(batch)[:, :length]

    module = Masked().eval()
    loaded = reloaded(motune.tune(module, [call(3, 5), call(3, 6)], 1e-3, threads=1), tmp_path)
    for inputs in call(1, 7), call(4, 1):
        assert_close(loaded(*inputs), module, *inputs)
    with pytest.raises(motune.MotuneError, match="call the tuned module with such arguments before you save it"):
        loaded(*call(1, 1))


def test_a_module_that_refuses_a_batch_of_one_is_saved(tmp_path):
    module = Lambda(lambda x: x[1] + x).eval()
    assert_close(reloaded(motune.compile(module, (rows(4),)), tmp_path)(rows(5)), module, rows(5))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.mul(*x.reshape(-1, 2, 16).unbind(1)),
        lambda x: torch.cat(x.split(12, dim=1)[::-1], dim=1),
        lambda x: torch.sub(*x.reshape(-1, 4, 8).chunk(2, dim=-1)),
        lambda x: x.split([1, x.shape[0] - 1])[1] * 2,
    ],
    ids=["unbind", "split", "chunk", "sizes"],
)
def test_splitting_leaves_the_batch_open(function):
    module = Lambda(function).eval()
    compiled = motune.compile(module, (rows(4),), threads=1)
    for count in (4, 7, 9):
        assert_close(compiled(rows(count)), module, rows(count))
    assert len(compiled._program.exports) == 1


def test_a_reshape_that_divides_by_a_size_leaves_it_open():
    def heads(x):
        frames = nn.functional.avg_pool1d(x.T[None], 3, 2).mT.contiguous()
        return frames.view(1, frames.shape[1], -1, 8).transpose(1, 2) * 2

    module = Lambda(heads).eval()
    compiled = motune.compile(module, (rows(20),), threads=1)
    assert_close(compiled(rows(31)), module, rows(31))
    assert len(compiled._program.exports) == 1


def test_a_wrong_rule_is_named_by_its_node_and_module(monkeypatch):
    monkeypatch.setitem(RULES, "Tanh", replace(RULES["Tanh"], function=lambda e, x: x.apply("sin")))
    module = nn.Sequential(nn.Linear(32, 8), nn.Sequential(nn.ReLU(), nn.Tanh()), nn.Linear(8, 2)).eval()
    with pytest.raises(motune.MotuneError, match=r"first at node 3 \(Tanh 1\.1\)"):
        motune.compile(module, (rows(3),))


def test_a_submodule_that_keeps_state_is_named():
    module = nn.Sequential(nn.Linear(32, 8), counting(), nn.Linear(8, 2)).eval()
    with pytest.raises(motune.MotuneError, match=r"first at the code of 1, which ends with node 2 \(Mul 1\)"):
        motune.compile(module, (rows(3),))
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in module.modules())
