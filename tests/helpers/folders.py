"""Small Hugging Face folders, and edits to them."""

import json

import transformers as hf
from safetensors.torch import load_file, save_file

SIZES = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.2}


def saved(folder, kind=hf.LlamaForCausalLM, **changes):
    model = kind(kind.config_class(**SIZES | changes)).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_()
    model.save_pretrained(folder)
    return model


def edit(path, **changes):
    """A JSON file, which is made if need be. `...` removes a key."""
    settings = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({name: value for name, value in settings.items() if value is not ...}))


def add_tensors(folder, tensors):
    path = folder / "model.safetensors"
    save_file({name: x.clone() for name, x in (load_file(path) | tensors).items()}, path, {"format": "pt"})


def add_pooling(folder, mode="mean_tokens"):
    """As sentence-transformers saves it."""
    steps = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in steps.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
