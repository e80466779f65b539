import pytest
import torch
import torch_npu
import torchair
from torch._dynamo.exc import BackendCompilerFailed

from vllm_ascend_mtp.simulator.rules import ContractError


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    with torch.compiler.set_stance("default"), torch.no_grad():
        yield


def compiled(function, fullgraph=True, device_tiling=True):
    config = torchair.CompilerConfig()
    config.experimental_config.tiling_schedule_optimize = device_tiling
    backend = torchair.get_npu_backend(compiler_config=config)
    return torch.compile(function, backend=backend, fullgraph=fullgraph, dynamic=False)


def random(*shape):
    return torch.randn(shape).bfloat16().npu()


def attend(operator, query, cache, table, lengths):
    return operator(
        query,
        cache,
        cache,
        actual_seq_kvlen=lengths,
        block_table=table,
        block_size=128,
        input_layout="BSND",
    )[0]


def attend_on_device(*inputs):
    return attend(torchair.ops.npu_fused_infer_attention_score_v2, *inputs)


@pytest.fixture
def attention_inputs():
    table = torch.tensor([[0], [1]], dtype=torch.int32).npu()
    return random(2, 1, 1, 128), random(2, 128, 128), table, torch.tensor([3, 90]).npu()


def test_a_graph_is_one_replay_and_keeps_its_writes(counted):
    step = compiled(lambda total, weight: total.add_(weight @ weight).shape)
    total, weight = torch.zeros(2, 2).npu(), torch.ones(2, 2).npu()
    step(total, weight)
    with counted() as counts:
        step(total, weight)
    assert counts == {"launches": 1, "graph_replays": 1}
    assert total.cpu().tolist() == [[4, 4], [4, 4]]


def test_device_lengths_are_read_at_each_run(attention_inputs, counted):
    *inputs, lengths = attention_inputs
    graph = compiled(attend_on_device)
    graph(*inputs, lengths)
    lengths.add_(7)
    with counted() as counts:
        got = graph(*inputs, lengths)
    assert "host_waits" not in counts
    expected = attend(torch_npu.npu_fused_infer_attention_score_v2, *inputs, [10, 97])
    assert torch.equal(got, expected)


def test_device_lengths_need_a_graph_with_device_tiling(attention_inputs):
    *inputs, lengths = attention_inputs
    with pytest.raises(ContractError, match="never eagerly"):
        attend_on_device(*inputs, lengths)
    with pytest.raises(BackendCompilerFailed, match="tiling_schedule_optimize"):
        compiled(attend_on_device, device_tiling=False)(*inputs, lengths)
    with pytest.raises(RuntimeError, match=r"must have dtype torch\.int64"):
        compiled(attend_on_device)(*inputs, lengths.int())


def test_a_graph_break_is_refused():
    def broken(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x + 1

    with pytest.raises(BackendCompilerFailed, match="one graph"):
        compiled(broken, fullgraph=False)(random(2))


def test_a_vllm_operator_is_refused():
    import vllm.model_executor.models.utils  # noqa: F401

    opaque = torch.ops.vllm.all_reduce
    with pytest.raises(BackendCompilerFailed, match=r"vLLM's operators.*all_reduce"):
        compiled(lambda x: opaque(x, "tp:0"))(random(2))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: x.amax(-1), "aten.amax"),
        (lambda x: x.sort(stable=True), "aten.sort.stable"),
        (lambda x: x.index_put((x.argmax(-1),), x), "aten.index_put"),
        (lambda x: torch_npu.npu_top_k_top_p(x, x[:, 0].clone()), "npu.npu_top_k_top_p"),
    ],
)
def test_an_operator_with_no_converter_is_refused(function, name):
    with pytest.raises(BackendCompilerFailed, match=f"no GE converter.*{name}"):
        compiled(function)(random(2, 2))


def test_a_recompile_is_refused_once_serving_has_begun(begin_serving):
    graph, x = compiled(lambda x: x + 1), random(2)
    graph(x)
    begin_serving()
    assert torch.equal(graph(x), x + 1)
    with pytest.raises(BackendCompilerFailed, match="once serving has begun"):
        graph(random(3))


@pytest.mark.parametrize(
    ("name", "kept"), [("npu_kv_rmsnorm_rope_cache", False), ("npu_kv_rmsnorm_rope_cache_v2", True)]
)
def test_an_unused_cache_write_is_kept_only_if_its_schema_declares_it(name, kept):
    operator = getattr(torch_npu, name)

    def write(*inputs):
        operator(*inputs, cache_mode="PA")
        return inputs[0] + 1

    cache = random(1, 16, 1, 512).zero_()
    entry = random(1, 1, 1, 576), random(512), random(1, 1, 1, 64), random(1, 1, 1, 64)
    inputs = *entry, torch.tensor([5]).npu(), random(1, 16, 1, 64), cache
    compiled(write)(*inputs)
    assert bool(cache.any()) == kept
    write(*inputs)
    assert cache.any()


class Scaler(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.values = factor, torch.ones(1).npu()

    def scale(self):
        self.values.mul_(self.factor)


def scale_through_cache(factor, folder):
    torch._dynamo.reset()
    scaler = Scaler(factor)
    torchair.inference.cache_compile(scaler.scale, dynamic=False, cache_dir=str(folder))()
    return scaler.values.item()


def test_a_cache_is_loaded_without_guards_unless_it_is_unreadable(tmp_path):
    assert scale_through_cache(2, tmp_path) == 2
    assert scale_through_cache(3, tmp_path) == 2
    (file,) = tmp_path.rglob("compiled_module")
    file.write_bytes(file.read_bytes()[:50])
    assert scale_through_cache(3, tmp_path) == 3


def test_a_saved_graph_runs_in_a_process_without_the_simulator(tmp_path, monkeypatch, run_python):
    monkeypatch.setenv("VLLM_ASCEND_MTP_SIM_FX_DIR", str(tmp_path))
    compiled(lambda x: x + torch.arange(3, device=x.device))(random(2, 3))
    (file,) = tmp_path.iterdir()
    result = run_python(f"""
        import runpy, sys, torch
        saved = runpy.run_path({str(file)!r})
        inputs = [torch.ones(spec["shape"], dtype=spec["dtype"]) for spec in saved["INPUTS"]]
        (out,) = saved["forward"](None, *inputs)
        print(out.tolist(), out.dtype, [name for name in sys.modules if "vllm" in name.split(".")])
    """)
    assert result.stdout == "[[1.0, 2.0, 3.0], [1.0, 2.0, 3.0]] torch.bfloat16 []\n", result.stderr


def test_a_view_to_another_width_must_be_reshaped():
    def run(program):
        words = torch.ones(2, 2, dtype=torch.int32, device="npu")
        return torch.compile(program, backend=torchair.get_npu_backend())(words).tolist()

    assert run(lambda words: words.view(torch.uint8).view(4, 4).sum(1)) == [1] * 4
    with pytest.raises(Exception, match="Bitcast"):
        run(lambda words: words.view(torch.uint8).sum(1))
