"""Real clients at their defaults, with a real model that has to choose between two tools."""

import asyncio
import json

import pytest

from refllm.convert import resolve_model
from tests.server.serving import point_clients_at, serving

pytestmark = [pytest.mark.real, pytest.mark.peer]  # the model is 3.4 GB

QUESTION = "What is the weather in Paris?"
calls = []


def get_weather(city: str) -> str:
    """Gives the weather in a city."""
    calls.append(city)
    return "It is snowing."


def add(a: int, b: int) -> str:
    """Adds two numbers."""
    calls.append((a, b))
    return str(a + b)


TOOLS = [add, get_weather]


@pytest.fixture(scope="module")
def server():
    path = resolve_model(repo="HuggingFaceTB/SmolLM2-1.7B-Instruct:Q8_0")
    with serving(path, "--temp", 0, "-n", 60) as client:
        yield client


def with_openai():
    import openai

    def described(function, **types):
        properties = {name: {"type": kind} for name, kind in types.items()}
        schema = {"type": "object", "properties": properties, "required": list(types)}
        return {
            "type": "function",
            "name": function.__name__,
            "description": function.__doc__,
            "parameters": schema,
        }

    tools = [described(add, a="integer", b="integer"), described(get_weather, city="string")]
    history = [{"role": "user", "content": QUESTION}]
    with openai.OpenAI() as client:
        output = client.responses.create(model="local", input=history, tools=tools).output
        assert [item.type for item in output] == ["function_call"], output
        (call,) = output
        result = get_weather(**json.loads(call.arguments))
        history += [call, {"type": "function_call_output", "call_id": call.call_id, "output": result}]
        return client.responses.create(model="local", input=history, tools=tools).output_text


def with_anthropic():
    anthropic = pytest.importorskip("anthropic")
    with anthropic.Anthropic() as client:
        runner = client.beta.messages.tool_runner(
            model="local",
            max_tokens=60,
            max_iterations=3,
            messages=[{"role": "user", "content": QUESTION}],
            tools=list(map(anthropic.beta_tool, TOOLS)),
        )
        return str(runner.until_done().content)


def with_openai_agents():
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)
    agent = agents.Agent("helper", tools=list(map(agents.function_tool, TOOLS)))
    return asyncio.run(agents.Runner.run(agent, QUESTION, max_turns=3)).final_output


def with_pydantic_ai():
    pydantic_ai = pytest.importorskip("pydantic_ai")
    limits = pydantic_ai.UsageLimits(request_limit=3)
    return asyncio.run(
        pydantic_ai.Agent("openai:local", tools=TOOLS).run(QUESTION, usage_limits=limits)
    ).output


def with_langchain():
    agent = pytest.importorskip("langchain.agents").create_agent("openai:local", TOOLS)
    return agent.invoke({"messages": [("user", QUESTION)]}, {"recursion_limit": 7})["messages"][-1].text


@pytest.mark.parametrize(
    "run", [with_openai, with_anthropic, with_openai_agents, with_pydantic_ai, with_langchain]
)
def test_the_model_calls_the_right_tool_and_reports_its_result(server, run, monkeypatch):
    point_clients_at(server, monkeypatch)
    calls.clear()
    answer = run()
    print(calls, answer)
    assert calls == ["Paris"] and "snow" in answer and "<" not in answer
