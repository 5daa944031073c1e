"""Small chat templates in the manner of each family, with answers as its models write them."""

import functools
import json
from dataclasses import dataclass, field

from tokenizers import AddedToken, Tokenizer

from cases import language_models

WEATHER = {
    "name": "get_weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "maxLength": 12},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "units": {"type": "array", "items": {"enum": ["C", "F"]}, "maxItems": 2},
            "hourly": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        },
        "required": ["city"],
    },
}
CLOCK = {"name": "get-time", "description": "The time."}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]
PARIS = {"name": "get_weather", "arguments": {"city": "Parí}s", "days": 3, "units": ["C"], "hourly": True}}
NOW = {"name": "get-time", "arguments": {}}
ARGUMENTS = json.dumps(PARIS["arguments"], ensure_ascii=False)


def template(calls, opening="assistant:", check=""):
    """`calls` is Jinja for a message's list of that name."""
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{% set calls = m.tool_calls %}"
        f"{check}<s>{{{{ m.role }}}}:{{{{ m.content }}}}{{% if calls %}}{calls}{{% endif %}}</s>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<s>{opening}{{% endif %}}"
    )


def each(call):
    return "{% for c in calls %}{% set f = c.function %}" + call + "{% endfor %}"


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('Refused') }}}}{{% endif %}}"


@dataclass(frozen=True)
class Family:
    template: str
    answer: str  # with every part that the family has
    special: tuple[str, ...] = ()  # tokens
    added: tuple[str, ...] = ()  # tokens that are not special
    reasoning: str = "Let me see."
    content: str = "One moment."
    calls: list = field(default_factory=lambda: [PARIS, NOW])

    @functools.cached_property
    def tokenizer(self):
        made = Tokenizer.from_str(_base())
        made.add_special_tokens(list(self.special))
        made.add_tokens([AddedToken(token, normalized=False) for token in self.added])
        return made


@functools.cache
def _base():
    return language_models.tokenizer().backend_tokenizer.to_str()


THINKS = "{# <think> #}"
TAGS = "<think>", "</think>", "<tool_call>", "</tool_call>"
HERMES = template(each("<tool_call>\n{{ f | tojson }}\n</tool_call>"))
IN_TAGS = f"<tool_call>\n{json.dumps(PARIS)}\n</tool_call>\n<tool_call>\n{json.dumps(NOW)}\n</tool_call>"
PAIRS = "{% for key, value in f.arguments.items() %}PAIR{% endfor %}"
SHORT_IDS = refusing("m.tool_call_id and m.tool_call_id | length != 9")
GEMMA = 'call:get_weather{city:<|"|>Parí}s<|"|>,days:3,units:[<|"|>C<|"|>],hourly:true}'
FAMILIES = {
    "qwen3": Family(THINKS + HERMES, f"<think>\nLet me see.\n</think>\n\nOne moment.\n{IN_TAGS}", added=TAGS),
    "tags as plain text": Family(THINKS + HERMES, f"<think>Let me see.</think>One moment.{IN_TAGS}"),
    "qwen3.5": Family(
        template(
            each(f"<tool_call>\n<function={{{{ f.name }}}}>\n{PAIRS}</function>\n</tool_call>").replace(
                "PAIR", "<parameter={{ key }}>\n{{ value }}\n</parameter>\n"
            ),
            opening="assistant:<think>\n",
        ),
        "Let me see.\n</think>\n\nOne moment.\n\n<tool_call>\n<function=get_weather>\n<parameter=city>\nParí}s\n"
        '</parameter>\n<parameter=days>\n3\n</parameter>\n<parameter=units>\n["C"]\n</parameter>\n<parameter=hourly>\n'
        "True\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=get-time>\n</function>\n</tool_call>",
        added=TAGS,
    ),
    "glm": Family(
        THINKS + template(each(f"<tool_call>{{{{ f.name }}}}{PAIRS}</tool_call>")).replace(
            "PAIR", "<arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>"
        ),
        "<think>Let me see.</think>One moment.<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Parí}s"
        "</arg_value><arg_key>days</arg_key><arg_value>3</arg_value><arg_key>units</arg_key><arg_value>['C']"
        "</arg_value><arg_key>hourly</arg_key><arg_value>true</arg_value></tool_call><tool_call>get-time</tool_call>",
        added=TAGS,
    ),
    "llama3": Family(
        template(
            each('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
            check=refusing("calls and calls | length > 1"),
        ),
        f'<|python_tag|>{{"name": "get_weather", "parameters": {ARGUMENTS}}}; '
        '{"type": "function", "name": "get-time", "parameters": {}}<|eom_id|>',
        special=("<|python_tag|>", "<|eom_id|>"),
        reasoning="",
        content="",
    ),
    "mistral 7b": Family(
        template("[TOOL_CALLS] [" + each("{{ f | tojson }}{{ ', ' if not loop.last }}") + "]", check=SHORT_IDS),
        f"One moment.[TOOL_CALLS] {json.dumps([PARIS, NOW | {'id': 'a12345678'}])}",
        special=("[TOOL_CALLS]",),
        reasoning="",
    ),
    "magistral": Family(
        "{# [THINK] #}" + template(each("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")),
        f"[THINK]Let me see.[/THINK]One moment.[TOOL_CALLS]get_weather[ARGS]{ARGUMENTS}[TOOL_CALLS]get-time[ARGS]{{}}",
        special=("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
    ),
    "gemma3": Family(  # which knows no tools
        "{% for m in messages %}" + refusing("m.role != ['user', 'assistant'][loop.index0 % 2]")
        + "<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}",
        f"One moment.\n{IN_TAGS}",
        reasoning="",
    ),
    "gemma4": Family(
        "{# <|channel> #}"
        + template(each(f"<|tool_call>call:{{{{ f.name }}}}{{{{ '{{' }}}}{PAIRS}}}<tool_call|>")).replace(
            "PAIR", """{{ key }}:<|"|>{{ value }}<|"|>{{ ',' if not loop.last }}"""
        ),
        f"<|channel>thought\nLet me see.\n<channel|>One moment.<|tool_call>{GEMMA}<tool_call|>"
        "<|tool_call>call:get-time{}<tool_call|><|tool_response>",
        special=("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    ),
    "gpt-oss": Family(
        "{# <|channel|>analysis #}"
        + template(
            "{% set f = calls[0].function %}<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json"
            "<|message|>{{ f.arguments | tojson }}<|call|>",
            opening="<|end|><|start|>assistant",
            check=refusing("calls and m.content and m.thinking"),
        ),
        "<|channel|>analysis<|message|>Let me see.<|end|><|start|>assistant<|channel|>commentary<|message|>One moment."
        "<|end|><|start|>assistant<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>"
        f"{ARGUMENTS}<|call|>",
        special=("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|call|>"),
        calls=[PARIS],
    ),
    "lfm2": Family(
        template(f"<|tool_call_start|>[{each('{{ f.name }}(' + PAIRS + '),')}]<|tool_call_end|>").replace(
            "PAIR", "{{ key }}={{ value | tojson }},"
        ),
        "One moment.<|tool_call_start|>[get_weather(city='Parí}s', days=3, units=[\"C\"], hourly=true), get-time()]"
        "<|tool_call_end|>",
        special=("<|tool_call_start|>", "<|tool_call_end|>"),
        reasoning="",
    ),
}  # fmt: skip

# Response templates in transformers' form, which between them have each parser, and an answer for each.
_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_THOUGHT = {"open_pattern": r"(?=[\s\S]*?</plan>)", "close_pattern": r"</plan>\s*"}
OWN_CALLS = {
    "json": (
        {"open": ["<call>", "<calls>"], "close": "</call>", "content": "json", "transform_each": True,
         "transform": {"type": "function", "function": {"name": "{tool}", "arguments": "{input.all}"}}},
        f'<calls>[{{"tool": "get_weather", "input": {{"all": {ARGUMENTS}}}}}]</call>',
    ),
    "dialect": (
        {"open_pattern": r"<call (?P<name>\w+)>", "close_pattern": r"</call>\s*", "content": "json", "repeats": True,
         "content_args": {"unquoted_keys": True, "string_delims": [["«", "»"]]}, "transform": _CALL},
        '<call get_weather>{city: «Parí}s», days: "3", units: [«C»], hourly: true}</call>',
    ),
    "xml-inline": (
        {"open": "<call>", "close_pattern": r"</call (?P<name>\w+)>", "content": "xml-inline", "repeats": True,
         "transform": _CALL, "content_args": {
             "tag_pattern": r"<(?P<key>\w+) (?P<kind>\w)>(?P<value>.*?)</>", "value_parser": {"name": "text"},
             "value_parser_by": {"group": "kind", "parsers": {"i": {"name": "int"}, "b": {"name": "bool"},
                                                              "j": {"name": "json"}}}}},
        '<call><city s> Parí}s </><days i>3</><units j>["C"]</><hourly b>True</></call get_weather>',
    ),
    "kv-lines": (
        {"open_pattern": r"CALL (?P<name>\w+)\n", "close_pattern": r"END|$", "content": "kv-lines", "repeats": True,
         "transform": _CALL},
        'CALL get_weather\ncity: Parí}s\ndays: 3.0\nunits: ["C"]\nhourly: true',
    ),
    "python-call-list": (
        {"open": "<call>", "close": "</call>", "content": "python-call-list", "transform_each": True,
         "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}},
        "<call>[get_weather(city='Parí}s', days=3, units=['C'], hourly=True)]</call>",
    ),
}  # fmt: skip


def own_template(kind):
    """A response template, and an answer with reasoning, content and a call of `PARIS`."""
    calls, written = OWN_CALLS[kind]
    fields = {"thinking": _THOUGHT, "tool_calls": calls, "content": {"close": "</s>"}}
    return {"start_anchor": "<s>assistant:", "fields": fields}, f" Let me see.\n</plan> One moment. {written}"
