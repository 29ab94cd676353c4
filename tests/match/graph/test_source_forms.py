"""One model in the forms that a later checkpoint may have, under the same rules."""

import copy
import json

import pytest
import torch
import transformers
from torch import nn

import ckptfmt
from ckptfmt import RefusedError
from tests.match.graph import models

pytestmark = pytest.mark.xdist_group("source forms")


class Llama:
    """A tied language model's graph, with rules from its folder and from its state dict."""

    def __init__(self, folder):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
        config = transformers.LlamaConfig(
            vocab_size=40, num_hidden_layers=1, use_cache=False, tie_word_embeddings=True, **sizes
        )
        self.folder, self.graph, self.inputs = folder, folder / "g.onnx", models.tokens()
        self.model = models.perturb(transformers.LlamaForCausalLM(config)).eval()
        models.export(models.Logits(self.model), self.inputs, self.graph, "legacy")
        self.model.save_pretrained(folder / "old")
        torch.save(self.model.state_dict(), folder / "old.pt")
        for name in ("old", "old.pt"):
            ckptfmt.match(self.graph, folder / name, folder / f"{name}.toml")
        # In values that bfloat16 holds exactly.
        models.perturb(self.model).bfloat16().float()
        self.model.model.rotary_emb = type(self.model.model.rotary_emb)(config)
        self.model.save_pretrained(folder / "new")

    def error(self, source, matched="old"):
        out, rules = self.folder / "out.onnx", self.folder / f"{matched}.toml"
        if isinstance(source, dict):
            torch.save(source, self.folder / "new.pt")
            source = self.folder / "new.pt"
        ckptfmt.reset(self.graph, source, out, rules=rules, fsync=False)
        return models.error(out, models.Logits(self.model), self.inputs)

    def with_config(self, **changes):
        folder = self.folder / "edited"
        self.model.save_pretrained(folder)
        config = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").write_text(json.dumps(config))
        return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return Llama(tmp_path_factory.mktemp("llama"))


def renamed(state, old, new):
    return {name.replace(old, new, 1): tensor for name, tensor in state.items()}


FORMS = {
    "state dict": lambda state: state,
    "untied": lambda state: {name: tensor.clone() for name, tensor in state.items()},
    "bfloat16": lambda state: {name: tensor.bfloat16() for name, tensor in state.items()},
    "wrapped": lambda state: renamed(state, "", "module._orig_mod."),
    "compiled layers": lambda state: renamed(state, "layers.0.", "layers.0._orig_mod."),
    "without its task": lambda state: renamed(
        {name: tensor for name, tensor in state.items() if name != "lm_head.weight"}, "model.", ""
    ),
    "under another task": lambda state: renamed(state, "", "policy.") | {"v.bias": torch.ones(1)},
    "obsolete buffer": lambda state: state | {"model.rotary_emb.inv_freq": torch.ones(4)},
}


@pytest.mark.parametrize("matched", ["old", "old.pt"])
@pytest.mark.parametrize("form", ["folder", *FORMS])
def test_rules_take_any_usual_form(llama, form, matched):
    source = llama.folder / "new" if form == "folder" else FORMS[form](llama.model.state_dict())
    assert llama.error(source, matched) < 1e-5


def test_a_head_that_was_untied_since_has_no_rule(llama):
    state = llama.model.state_dict() | {"lm_head.weight": torch.randn(40, 16)}
    with pytest.raises(RefusedError, match=r"lm_head\.weight"):
        llama.error(state)
    # The state dict had both names, and the graph has a tensor for each.
    assert llama.error(state, "old.pt") > 0.1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rms_norm_eps": 0.1}, "rms_norm_eps in config.json was 1e-06, and is now 0.1"),
        ({"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 2}}, "rope_type"),
    ],
)
def test_a_changed_setting_is_refused_by_name(llama, changes, words):
    with pytest.raises(RefusedError, match=words):
        llama.error(llama.with_config(**changes))


def test_another_release_of_the_library_is_no_obstacle(llama):
    older = {"rope_parameters": None, "rope_theta": 10000, "rope_scaling": None, "use_cache": True}
    assert llama.error(llama.with_config(transformers_version="4.31.0", novel=1, **older)) < 1e-5


@pytest.mark.parametrize("exporter", ["legacy", "dynamo"])
def test_an_adapter_goes_onto_a_graph_with_unmerged_lora(tmp_path, exporter):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    base = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0", "2"])).eval()
    graph, out, inputs = tmp_path / "g.onnx", tmp_path / "out.onnx", (torch.randn(2, 5, 8),)
    models.export(model, inputs, graph, exporter)
    model.save_pretrained(tmp_path / "old")
    whole = ckptfmt.Checkpoint(weights={k: v.numpy() for k, v in model.state_dict().items()})
    from_adapter, from_whole = (
        ckptfmt.match(graph, old).rules for old in (tmp_path / "old", whole)
    )
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "new")
    for rules in (from_adapter, from_whole):
        ckptfmt.reset(graph, tmp_path / "new", out, rules=rules, missing="keep")
        assert models.error(out, model, inputs) < 1e-4

    rescaled = copy.deepcopy(model)
    rescaled.peft_config["default"].lora_alpha = 32
    rescaled.save_pretrained(tmp_path / "rescaled")
    with pytest.raises(RefusedError, match=r"lora_alpha in adapter_config\.json was 8"):
        ckptfmt.reset(graph, tmp_path / "rescaled", out, rules=from_adapter, missing="keep")
