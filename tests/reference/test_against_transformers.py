"""Our layers and the judge's shortcuts, against `transformers` run the slow way."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from vllm_ascend_mtp.reference.judge import Judge
from vllm_ascend_mtp.reference.language import prompt_ids
from vllm_ascend_mtp.tools.demo.model import DemoModel

MTP_PREFIX = "model.layers.2."


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def weights(untrained_model):
    return {k: v.float() for k, v in load_file(untrained_model / "model.safetensors").items()}


@pytest.fixture(scope="module")
def untrained_judge(untrained_model):
    return Judge(untrained_model)


def test_the_trained_target_is_the_one_that_transformers_loads(untrained_judge, weights):
    model = DemoModel()
    model.load_state_dict({k.removeprefix("model."): v for k, v in weights.items()}, strict=False)
    ids = prompt_ids(600, seed=0)
    logprobs = model.lm_head(model(torch.tensor([ids])))[0].log_softmax(-1)
    torch.testing.assert_close(logprobs, untrained_judge.logprobs(ids), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def mtp_block(untrained_judge, weights, tmp_path_factory):
    """The MTP layer's decoder block and head, as a one-layer `transformers` model."""
    directory = tmp_path_factory.mktemp("mtp_block")
    config = untrained_judge.target.config
    one_moe_layer = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    type(config).from_dict(config.to_dict() | one_moe_layer).save_pretrained(directory)
    own = {k.removeprefix(MTP_PREFIX): v for k, v in weights.items() if k.startswith(MTP_PREFIX)}
    in_block = ("self_attn", "mlp", "input_layernorm", "post_attention_layernorm")
    tensors = {f"model.layers.0.{k}": v for k, v in own.items() if k.startswith(in_block)}
    tensors["model.embed_tokens.weight"] = own["embed_tokens.weight"]
    tensors["model.norm.weight"] = own["shared_head.norm.weight"]
    tensors["lm_head.weight"] = own["shared_head.head.weight"]
    save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})
    return AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)


def draft_one_round(target, mtp_block, weights, known, num_drafts):
    """Appends one row for each step, and runs the block over all rows again."""

    def normed(x, name):
        return torch.rms_norm(x, x.shape[-1:], weights[f"{MTP_PREFIX}{name}.weight"], 1e-6)

    tokens = known[1:]
    states = target.model(torch.tensor([known[:-1]])).last_hidden_state[0]
    logits = []
    for _ in range(num_drafts):
        embeddings = weights[f"{MTP_PREFIX}embed_tokens.weight"][tokens]
        embeddings[0] = 0
        joined = torch.cat([normed(embeddings, "enorm"), normed(states, "hnorm")], dim=-1)
        rows = joined @ weights[f"{MTP_PREFIX}eh_proj.weight"].T
        state = mtp_block.model(inputs_embeds=rows[None]).last_hidden_state[0, -1:]
        logits.append(mtp_block.lm_head(state)[0])
        tokens = [*tokens, int(logits[-1].argmax())]
        states = torch.cat([states, state])
    return torch.stack(logits)


def test_all_rounds_at_once_match_one_round_at_a_time(untrained_judge, mtp_block, weights):
    ids, starts, target = prompt_ids(40, seed=0), [0, 1, 17, 18, 38], untrained_judge.target
    tokens = torch.tensor([ids])
    states = target.model(tokens).last_hidden_state
    together = untrained_judge.drafter(tokens, states, torch.tensor(starts), num_drafts=5)[0]
    proposals = untrained_judge.drafts(ids[:1], ids[1:], num_drafts=5)
    for start, logits in zip(starts, together, strict=True):
        expected = draft_one_round(target, mtp_block, weights, ids[: start + 2], num_drafts=5)
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
        assert list(proposals[start + 1]) == expected.argmax(-1).tolist()


def test_the_checkpoint_has_deepseeks_names_and_types(untrained_model):
    tensors = load_file(untrained_model / "model.safetensors")
    for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm", "mlp.experts.15.up_proj"):
        assert tensors[f"{MTP_PREFIX}{name}.weight"].dtype == torch.bfloat16
    assert tensors[f"{MTP_PREFIX}shared_head.head.weight"].equal(tensors["lm_head.weight"])
    assert tensors[f"{MTP_PREFIX}embed_tokens.weight"].equal(tensors["model.embed_tokens.weight"])


def copy_without(source, destination, prefix):
    (destination / "config.json").write_text((source / "config.json").read_text())
    tensors = load_file(source / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}
    save_file(kept, destination / "model.safetensors", metadata={"format": "pt"})
    return destination


def test_a_model_with_no_mtp_layer_is_judged_only_without_drafts(untrained_model, tmp_path):
    judge = Judge(copy_without(untrained_model, tmp_path, MTP_PREFIX))
    samples = [([0, 5], [6, 7, 8])]
    assert judge.verdict(samples).tokens == 3
    with pytest.raises(ValueError, match="no MTP layer"):
        judge.verdict(samples, num_drafts=1)


def test_a_missing_tensor_is_named(untrained_model, tmp_path):
    with pytest.raises(ValueError, match=r"model\.norm\.weight"):
        Judge(copy_without(untrained_model, tmp_path, "model.norm."))


@pytest.mark.parametrize("samples", [[], [([], [5])], [([5], [])]])
def test_nothing_to_judge_is_an_error_not_a_pass(untrained_judge, samples):
    with pytest.raises(ValueError, match="sample"):
        untrained_judge.verdict(samples)
