"""`python -m benchmarks.gpu`, as far as it goes without a card."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import checks
from benchmarks.gpu.peers import flash_linear_attention
from benchmarks.gpu.runners import Interpreter
from s1rt.engines.kernels.forests import index_tables, random_inputs
from s1rt.engines.kernels.reference import reference, relative_error
from s1rt.runtime.bundle.manifest import Mixer
from s1rt.runtime.execution.tables import ChunkColumn, Segment

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_without_a_card_it_interprets_and_says_what_it_skipped(capsys):
    assert command.main([]) == 0
    lines = capsys.readouterr().out.splitlines()
    skipped = " ".join(line for line in lines if line.startswith("skipped"))
    assert all(name in skipped for name in ("flash-linear-attention", "memcheck", "racecheck"))
    assert lines[-2] == "11 passed, 0 failed, 3 skipped"
    assert "nothing was timed" in lines[-1]


@pytest.mark.parametrize(("part", "failures"), [("checks", 3), ("peers", 1), ("pass", 1)])
def test_each_part_fails_if_blocks_forget_their_prefix(monkeypatch, capsys, part, failures):
    prepare = Interpreter.prepare

    def forgetful(self, mixer, tensors, scratch):
        tensors["chunk_table"][:, [ChunkColumn.PAST_START, ChunkColumn.PAST_STOP, ChunkColumn.LOAD_SLOT]] = 0
        return prepare(self, mixer, tensors, scratch)

    monkeypatch.setattr(Interpreter, "prepare", forgetful)
    assert command.main(["--only", part]) == 1
    failed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED")]
    assert len(failed) == failures and all(": error " in line for line in failed)


def recurrence(q, k, v, g, beta, cu_seqlens, use_qk_l2norm_in_kernel, initial_state=None, **_):
    """What flash-linear-attention documents that `chunk_gated_delta_rule` computes."""
    assert use_qk_l2norm_in_kernel and q.dtype == k.dtype == v.dtype == torch.bfloat16
    q, k = (F.normalize(x[0].float(), dim=-1).repeat_interleave(v.shape[2] // x.shape[2], 1) for x in (q, k))
    outputs, states = [], []
    for number, tokens in enumerate(map(range, cu_seqlens, cu_seqlens[1:])):
        state = torch.zeros(*k.shape[1:], v.shape[3]) if initial_state is None else initial_state[number]
        for t in tokens:
            state = state * g[0, t].exp()[:, None, None]
            error = beta[0, t, :, None] * (v[0, t] - torch.einsum("hk,hkv->hv", k[t], state))
            state = state + k[t, :, :, None] * error[:, None]
            outputs.append(torch.einsum("hk,hkv->hv", q[t], state) * k.shape[2] ** -0.5)
        states.append(state)
    return torch.stack(outputs)[None], torch.stack(states)


@pytest.mark.parametrize("forest", [[(9, (3,))], [(9, (3, 0, 5)), (4, (2,)), (6, (1, 2))]])
def test_flash_linear_attention_is_given_the_same_work(monkeypatch, forest):
    rule = SimpleNamespace(chunk_gated_delta_rule=recurrence)
    convolution = SimpleNamespace(causal_conv1d=lambda x, weight, activation: None)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", rule)
    monkeypatch.setitem(sys.modules, "fla.modules.causal_conv1d", convolution)
    mixer = Mixer("delta_rule", 4, 2, 16, 8, conv_width=4)
    inputs = random_inputs(mixer, forest)
    segments = [Segment(*row) for row in index_tables(forest, 4).segments.tolist()]
    peer = flash_linear_attention(mixer, Interpreter().tensors(mixer, inputs), segments)
    assert relative_error(peer.gather(peer.run()).numpy(), reference(mixer, forest, inputs)) < 0.02


@pytest.mark.parametrize(
    ("script", "passed", "detail"),
    [
        (None, None, "not on the PATH"),
        ("echo ========= ERROR SUMMARY: 0 errors", True, "ERROR SUMMARY: 0 errors"),
        ("echo Invalid __global__ write; exit 1", False, "Invalid __global__ write"),
        ("echo Error: Device not supported; exit 1", None, "does not support this GPU"),
    ],
)
def test_the_sanitizers_verdict_is_passed_on(tmp_path, monkeypatch, script, passed, detail):
    if script:
        (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    result = checks.sanitize("memcheck")
    assert result.passed is passed and detail in result.detail
