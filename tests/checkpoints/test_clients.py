"""Real clients against the server on loopback, with a small model that was trained to call tools."""

import json

import openai
import pydantic
import pytest
from e2e.test_serving import serving
from helpers.harness import CPU

import anychip

NAME = "ibm-granite/granite-4.0-350m"
QUESTION = "What is the weather like in Boston right now?"
FORECAST = "17 degrees Celsius and foggy"
FACTS = {
    "The capital of France is": ["Paris", "Berlin", "a kind of cheese"],
    "Water freezes at": ["zero degrees Celsius", "noon", "100 °C"],
    "A spider has": ["eight legs", "six legs", "wings"],
    "Die Hauptstadt Österreichs ist": ["Wien", "Zürich", "東京"],
    "17 + 26 =": ["43", "33", "42"],
    "The third longest river of Peru is the": ["Putumayo", "Amazon", "Thames"],
}


class GetWeather(pydantic.BaseModel):
    """Get the current weather in a city."""

    city: str


class Person(pydantic.BaseModel):
    """A person who is mentioned in a text."""

    name: str
    age: int
    hobbies: list[str]


PERSON = Person(name="Ada", age=36, hobbies=["chess", "rowing"])
EXTRACT = "Extract the person: Ada is 36 years old, and her hobbies are chess and rowing."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2", "HF_UPDATE_DOWNLOAD_COUNTS"):
            patch.setenv(name, "false")
        for name in ("HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
            patch.setenv(name, "1")
        patch.setenv("NO_PROXY", "127.0.0.1")
        path = tmp_path_factory.mktemp("clients") / "lm.anychip"
        anychip.compile(NAME, targets=CPU, dtype="f32").save(path)
        with serving(path, "--max-model-len", "2048") as made:
            yield made


def test_openai_parses_structured_output(server):
    messages = [{"role": "user", "content": EXTRACT}]
    answer = server.client.chat.completions.parse(model=NAME, messages=messages, response_format=Person, temperature=0)
    assert answer.choices[0].message.parsed == PERSON


@pytest.mark.parametrize("strict", [False, True])
def test_openai_runs_a_tool_loop(server, strict):
    tool, messages = openai.pydantic_function_tool(GetWeather), [{"role": "user", "content": QUESTION}]
    tool["function"]["strict"] = strict
    chats, options = server.client.chat.completions, {"model": NAME, "tools": [tool], "temperature": 0}
    (whole,) = chats.create(messages=messages, **options).choices
    with chats.stream(messages=messages, **options) as stream:
        (streamed,) = stream.get_final_completion().choices
    for choice in (whole, streamed):
        ((call,), reason) = choice.message.tool_calls, choice.finish_reason
        assert (call.function.name, json.loads(call.function.arguments)) == ("GetWeather", {"city": "Boston"})
        assert reason == "tool_calls" and not choice.message.content
    messages += [streamed.message, {"role": "tool", "tool_call_id": call.id, "content": FORECAST}]
    (last,) = chats.create(messages=messages, **options).choices
    assert last.finish_reason == "stop" and "17" in last.message.content and "fog" in last.message.content


@pytest.mark.clients
def test_langchain_calls_tools(server):
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    @tool
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        return FORECAST

    model = ChatOpenAI(model=NAME, base_url=str(server.client.base_url), api_key="none", temperature=0, max_retries=0)
    bound, messages = model.bind_tools([get_weather]), [HumanMessage(QUESTION)]
    first, *rest = bound.stream(messages)
    for said in (bound.invoke(messages), sum(rest, first)):
        assert [(call["name"], call["args"]) for call in said.tool_calls] == [("get_weather", {"city": "Boston"})]
    assert "17" in bound.invoke([*messages, said, get_weather.invoke(said.tool_calls[0])]).content
    assert model.bind_tools([get_weather], tool_choice="any").invoke("Hello!", max_tokens=60).tool_calls
    for method in ("json_schema", "function_calling"):
        assert model.with_structured_output(Person, method=method).invoke(EXTRACT) == PERSON


@pytest.mark.clients
def test_the_evaluation_harness_scores_as_with_transformers(server):
    import datasets
    import lm_eval
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    def scores(model):
        rows = datasets.Dataset.from_list([{"start": start, "ends": ends, "label": 0} for start, ends in FACTS.items()])
        config = {"task": "facts", "output_type": "multiple_choice", "test_split": "test", "num_fewshot": 0}
        config |= {"doc_to_text": "start", "doc_to_choice": "ends", "doc_to_target": "label"}
        config |= {"custom_dataset": lambda **_: {"test": rows}, "metric_list": [{"metric": "acc"}]}
        found = lm_eval.evaluate(model, {"facts": ConfigurableTask(config=config)}, bootstrap_iters=0)
        pairs = [pair for sample in found["samples"]["facts"] for pair in sample["filtered_resps"]]
        return found["results"]["facts"]["acc,none"], *zip(*pairs, strict=True)

    accuracy, logprobs, greedy = scores(HFLM(NAME, dtype="float32", device="cpu"))
    assert len(logprobs) == 18 and any(greedy)
    for tokenizer in ("huggingface", "remote"):
        url = f"{server.client.base_url}completions"
        ours = scores(LocalCompletionsAPI(model=NAME, base_url=url, tokenizer_backend=tokenizer, batch_size=4))
        assert ours == (accuracy, pytest.approx(logprobs, abs=1e-3), greedy)
        print(tokenizer, accuracy, max(abs(a - b) for a, b in zip(ours[1], logprobs, strict=True)))
