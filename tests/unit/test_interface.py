"""The names, signatures, flags, keys and routes that the manual of release 0.1.0 shows.

An addition passes. A removal, a new order or another default fails, since it would break a program that follows it.
"""

import inspect
import json
import shlex
from importlib.metadata import entry_points
from operator import attrgetter

import pytest
from cases import format1
from starlette.testclient import TestClient

import anychip
import anychip.comparison
import anychip.extend
from anychip import cli
from anychip.integrations.server import Settings, create_app
from anychip.targets import parse_targets

# fmt: off
SIGNATURES = {
    "compile": lambda model, args=None, kwargs=None, dynamic_shapes=None, targets=None, dtype=None, quantize=None,
        calibration=None, *, shapes=None, trust_remote_code=False, dump=None, tuning=None, generate=True, cache=True,
        extensions=(): ...,
    "load": lambda source, device="auto", weights=None, threads=None, *, check=True, verify_weights=True: ...,
    "compare": lambda source, devices=None, inputs=None, weights=None, *, save=None, load=(), locate=False,
        timeout=600, text=None, float_model=None: ...,
    "comparison.add_traced_code": lambda source: ...,
    "tune": lambda source, device="auto", *, at=(), seconds=300, threads=None: ...,
    "Artifact.save": lambda self, path, weights=True: ...,
    "Model.__call__": lambda self, *args, **kwargs: ...,
    "Model.run": lambda self, inputs: ...,
    "Model.reset": lambda self: ...,
    "Model.close": lambda self: ...,
    "Pipeline": lambda model, top=5: ...,
    "Pipeline.__call__": lambda self, text=None, pair=None, *, image=None: ...,
    "Quantization": lambda scheme, group_size=32, skip=(), wider=..., embeddings="int8", max_error=None,
        samples=64: ...,
    "LLM": lambda source, device="auto", weights=None, threads=None, *, max_model_len=None, kv_cache_bytes=None,
        max_num_seqs=..., max_num_batched_tokens=None, enable_prefix_caching=True, chat_template=None, check=True,
        verify_weights=True: ...,
    "LLM.generate": lambda self, prompts, **options: ...,
    "LLM.chat": lambda self, messages, chat_template_kwargs=None, **options: ...,
    "LLM.stream": lambda self, prompt, **options: ...,
    "LLM.chat_prompt": lambda self, messages, chat_template_kwargs=None: ...,
    "LLM.submit": lambda self, jobs: ...,
    "LLM.stats": lambda self: ...,
    "LLM.close": lambda self: ...,
    "extend.Operator": lambda op, fallback, kernel=None, configure=None: ...,
    "extend.Configuration": lambda grid, arguments=..., num_warps=4, num_stages=2: ...,
    "extend.TensorType": lambda shape, dtype: ...,
    "extend.product": lambda dims: ...,
    "extend.rewrites": lambda *roots: ...,
    "extend.sole_producer": lambda value, *names: ...,
    "extend.uniform": lambda value: ...,
    "extend.Value.made_by": lambda self, *names: ...,
    "extend.Builder.aten": lambda self, name, *args, result: ...,
    "extend.tensors.elementwise": lambda b, name, *args, dtype=None: ...,
    "extend.tensors.view": lambda b, x, *shape: ...,
    "extend.tensors.permute": lambda b, x, *order: ...,
    "extend.tensors.cast": lambda b, x, dtype: ...,
    "extend.tensors.full": lambda b, kind, value: ...,
}
# fmt: on
ERRORS = ("CompileError", "ArtifactError", "DeviceError", "InputError", "WeightsError", "MismatchError")
TARGETS = {
    "cpu": "x86-64-v4-bf16 x86-64-v4-vnni x86-64-v4 x86-64-v3 aarch64 aarch64-dotprod riscv64",
    "cuda": "sm_75 sm_80 sm_86 sm_87 sm_89 sm_90 sm_100 sm_103 sm_110 sm_120",
    "rocm": "gfx90a gfx942 gfx950 gfx1100 gfx1101 gfx1102 gfx1151 gfx1200 gfx1201",
    "vulkan": "desktop",
}
_LOADING = "m.anychip --device cuda:1 --threads 2 --weights w --no-check"
COMMAND_LINES = [
    "compile m.py:make -o m.anychip -t cpu,cuda --dtype tf32 --shape x:1..32x3 --shape y:1..x3 --quantize int4"
    " --calibration text.txt --max-error 0.1 --no-weights --no-generate --trust-remote-code --tuning tuning.json"
    " --extension a.py --extension b.py --no-cache --dump dump --verbose",
    f"run {_LOADING} --inputs in.npz --json --text a --pair b --image cat.jpg --top 3 --outputs out.npz",
    f"bench {_LOADING} --inputs in.npz --json --seconds 0.5 --profile",
    "compare m.anychip --devices cpu,vulkan --inputs in.npz --weights w --save r --load a b --locate --text text.txt"
    " --float m --html report.html --json --timeout 60",
    "compare m.anychip --trace traced.anychip",
    "tune m.anychip -o tuning.json --device cuda --at batch=8,sequence=128 --at batch=1 --seconds 9 --threads 2",
    f"generate {_LOADING} Why? --raw --system Brief. --max-tokens 9 --temperature 0.8 --top-k 5 --top-p 0.9 --seed 1"
    " --repetition-penalty 1.1 --presence-penalty 1 --frequency-penalty 1 --stop a --stop b",
    f"serve {_LOADING} --host 127.0.0.1 --port 0 --api-key a b --served-model-name a b --max-model-len 8k"
    " --kv-cache-memory-bytes 2G --max-num-seqs 8 --max-num-batched-tokens 8K --no-enable-prefix-caching"
    " --chat-template chat.jinja --max-num-queued-reqs 9 --max-body-bytes 4M --shutdown-timeout 5",
    *(f"serve m.anychip --pooling {mode}" for mode in ("mean", "cls", "last", "max")),
    "inspect m.anychip --json",
    "devices --json",
    *(f"completion {shell}" for shell in ("bash", "zsh", "tcsh")),
]
DEFAULTS = {
    "run m": {"device": "auto", "top": 5},
    "compare m": {"timeout": 600},
    "tune m -o t": {"device": "auto", "seconds": 300},
    "serve m": {"host": "127.0.0.1", "port": 8000, "max_num_queued_reqs": 1024, "max_body_bytes": 4 << 20},
}
PRINTING = {
    "compare": "compare traced.anychip --devices cpu --locate",
    "compare quantized": "compare quantized.anychip --devices cpu",
    "bench": "bench plain.anychip --device cpu --seconds 0 --profile",
    "devices": "devices",
    "run": "run state.anychip --device cpu",
    "run text": "run text.anychip --text 'the sky'",
}
SAMPLING = {"temperature": 0.8, "top_k": 5, "top_p": 0.9, "seed": 1, "max_tokens": 3, "logit_bias": {5: 1.0}}
SAMPLING |= {"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1}
SAMPLING |= {"stop": ["never"], "stop_token_ids": [2], "ignore_eos": True}
TALK = [{"role": "user", "content": "Why?"}]


def assert_has(thing, names):
    assert not [name for name in names.split() if not hasattr(thing, name)], thing


def by_position(parameters):
    return [each.name for each in parameters.values() if each.kind == each.POSITIONAL_OR_KEYWORD]


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    """`...` stands for any default."""
    old, new = (inspect.signature(each).parameters for each in (SIGNATURES[name], attrgetter(name)(anychip)))
    assert by_position(new)[: len(by_position(old))] == by_position(old)
    for was in old.values():
        if was.kind in (was.VAR_POSITIONAL, was.VAR_KEYWORD):
            assert was.kind in [each.kind for each in new.values()]
            assert was.kind == was.VAR_KEYWORD or by_position(new) == by_position(old)
        elif was.default is not was.empty:
            assert new[was.name].default is not was.empty and was.default in (..., new[was.name].default), was.name
        else:
            assert was.name in new
    added = [each for each in new.values() if each.name not in old and "VAR" not in each.kind.name]
    assert not [each.name for each in added if each.default is each.empty]


def test_exported_names():
    assert {name for name in SIGNATURES if "." not in name} | {"Artifact", "Completion", "Model"} <= {*anychip.__all__}
    assert {*ERRORS, "AnychipError"} <= {*anychip.__all__}
    assert all(issubclass(getattr(anychip, name), anychip.AnychipError) for name in ERRORS)
    extending = {name.split(".")[1] for name in SIGNATURES if name.startswith("extend.")} | {"Op", "Pass"}
    assert extending <= {*anychip.extend.__all__}
    assert_has(anychip.extend.Op, "args operands result")
    assert_has(anychip.extend.Value, "shape dtype type users")


def test_target_names():
    names = [f"{backend}:{chip}" for backend, chips in TARGETS.items() for chip in chips.split()] + ["vulkan", "metal"]
    assert [target.name for target in parse_targets(names)] == names
    assert [target.name for target in parse_targets("cuda,rocm")] == ["cuda:sm_80", "cuda:sm_90", "rocm:gfx942"]


def test_the_backend_for_torch_compile():
    (point,) = entry_points(group="torch_dynamo_backends", name="anychip")
    with pytest.raises(anychip.CompileError) as refusal:
        point.load()(None, [], options={"other": 1})
    assert all(name in str(refusal.value) for name in ("freeze", "fallback", "threads", "tuning", "extensions"))


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_command_line(line):
    parser, (command, *words) = cli._parser(), shlex.split(line)
    own = next(each for each in parser.parse_args([command, *words]).parsers if each.prog.endswith(command))
    assert {word for word in words if word.startswith("-")} <= own._option_string_actions.keys()  # not as prefixes


@pytest.mark.parametrize("line", DEFAULTS)
def test_defaults_of_flags(line):
    assert DEFAULTS[line].items() <= vars(cli._parser().parse_args(line.split())).items()


def test_exit_statuses(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.chdir(format1.FOLDER)
    assert cli.main(["inspect", "state.anychip"]) == 0
    assert cli.main(["compare", "state.anychip", "--devices", "cpu", "--timeout", "0.001"]) == 1
    assert cli.main(["inspect", "missing.anychip"]) == cli.main(["compare", "state.anychip", "--devices", "none"]) == 2
    monkeypatch.setattr(anychip.Artifact, "open", interrupt)
    assert cli.main(["inspect", "state.anychip"]) == 130


@pytest.mark.parametrize("name", PRINTING)
def test_json_keys(name, monkeypatch, capsys):
    """Those of `inspect` are compared with their values, in e2e/test_format1.py."""
    monkeypatch.chdir(format1.FOLDER)
    assert cli.main([*shlex.split(PRINTING[name]), "--json"]) == 0
    assert not {*format1.recorded()["keys"][name]} - format1.key_paths(json.loads(capsys.readouterr().out))


def test_a_model_a_report_and_a_table(tmp_path):
    with anychip.load(format1.path("state"), "cpu", check=False) as model:
        assert (model.device, model.target, model.status) == ("cpu", format1.CPU, "unchecked")
        (given,), (result,) = model.signature.inputs, model.signature.outputs
        assert [*model.run({given.name: format1.waves(1, 4)})] == [result.name]
    report = anychip.compare(format1.path("traced"), [], load=format1.FOLDER / "traced.results")
    assert report.ok is report.as_dict()["ok"] is True and report["vulkan"].finding is None
    assert "vulkan" in report.html()
    anychip.tune(format1.path("state"), "cpu", seconds=0).save(tmp_path / "tuning.json")
    assert {"format", "entries"} <= json.loads((tmp_path / "tuning.json").read_text()).keys()


@pytest.fixture(scope="module")
def llm():
    with anychip.LLM(format1.path("chat"), "cpu") as loaded:
        yield loaded


def test_completions(llm):
    (whole,) = llm.chat(TALK, chat_template_kwargs={}, logprobs=2, **SAMPLING)
    assert isinstance(whole, anychip.Completion)
    assert_has(whole, "text token_ids finish_reason logprobs prompt_tokens cached_tokens")
    pieces = llm.stream(llm.chat_prompt(TALK), **SAMPLING)
    assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
    cancel = llm.submit([("the sky", {"max_tokens": 1}, lambda piece: None)])
    cancel()
    assert_has(llm.stats(), "running waiting pages free_pages")


def test_routes(llm):
    shared = SAMPLING | {"model": "lm", "n": 2, "add_special_tokens": False, "return_token_ids": True}
    bodies = {
        "/v1/completions": {"prompt": "the sky", "logprobs": 1},
        "/v1/chat/completions": {"messages": TALK, "logprobs": True, "chat_template_kwargs": {}},
    }
    with TestClient(create_app(llm, Settings(["lm"], ["key"]))) as client:
        statuses = [client.get(path).status_code for path in ("/health", "/metrics", "/v1/models", "/v1/other")]
        assert statuses == [200, 200, 401, 404]
        client.headers["Authorization"] = "Bearer key"
        assert [model["id"] for model in client.get("/v1/models").json()["data"]] == ["lm"]
        for path, body in bodies.items():
            answer = client.post(path, json=shared | body).json()
            assert {"choices.token_ids", "choices.logprobs", "usage.total_tokens"} <= format1.key_paths(answer)
            assert client.post(path, json=shared | body | {"stream": True}).text.endswith("data: [DONE]\n\n")
        assert "does not serve" in client.post("/v1/embeddings", json={"input": "a"}).json()["error"]["message"]
        refused = client.post("/v1/completions", json={"prompt": "a", "max_tokens": 99})
        assert (refused.status_code, refused.json()["error"]["code"]) == (400, "context_length_exceeded")
        assert "\nanychip_requests_total{" in client.get("/metrics").text
