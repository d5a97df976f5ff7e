"""Agent frameworks at their default settings, each running a tool and reading structured output.

They are heavy, so each test skips unless its packages are installed: `pip install -e ".[test,clients]"`.
"""

import asyncio

import pytest
from pydantic import BaseModel

from tests.server.serving import call_text, point_clients_at

pytestmark = pytest.mark.slow

QUESTION = "What is the weather in Paris?"
CALL = "I need the tool.\n</think>\n\n" + call_text("weather", city="Paris")
ANSWER = "Now I know.\n</think>\n\nIt is sunny."
REPORT = 'Now I know.\n</think>\n\n{"sunny": true}'


class Report(BaseModel):
    sunny: bool


def weather(city: str) -> str:
    """Gives the weather in a city."""
    return f"Sun in {city}"


@pytest.fixture(autouse=True)
def environment(agent, monkeypatch):
    point_clients_at(agent, monkeypatch)


@pytest.fixture(scope="module")
def loop():
    """One for all tests, because the frameworks keep their HTTP clients."""
    with asyncio.Runner() as runner:
        yield runner


def tool_was_run(agent):
    return "Sun in Paris" in agent.script.prompts[1]


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic(agent, stream):
    anthropic = pytest.importorskip("anthropic")
    request = {"model": "local", "max_tokens": 500, "messages": [{"role": "user", "content": QUESTION}]}
    agent.script.say(CALL, ANSWER, REPORT)
    with anthropic.Anthropic(_strict_response_validation=True) as client:
        runner = client.beta.messages.tool_runner(
            tools=[anthropic.beta_tool(weather)], stream=stream, **request
        )
        thinking, text = runner.until_done().content
        assert (thinking.thinking, text.text) == ("Now I know.", "It is sunny.") and tool_was_run(agent)
        message = client.messages.parse(output_format=Report, **request)
        assert message.parsed_output == Report(sunny=True)
        counted = client.messages.count_tokens(model="local", messages=request["messages"])
        assert counted.input_tokens == message.usage.input_tokens + message.usage.cache_read_input_tokens
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            client.messages.create(system="é" * 3000, stream=stream, **request)


@pytest.mark.parametrize("stream", [False, True])
def test_openai_agents(agent, loop, stream):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)
    forecaster = agents.Agent("forecaster", tools=[agents.function_tool(weather)], output_type=Report)

    async def run():
        if not stream:
            return await agents.Runner.run(forecaster, QUESTION)
        result = agents.Runner.run_streamed(forecaster, QUESTION)
        async for _ in result.stream_events():
            pass
        return result

    agent.script.say(
        *(reply.partition("</think>\n\n")[2] for reply in (CALL, REPORT))
    )  # it turns thinking off
    assert loop.run(run()).final_output == Report(sunny=True) and tool_was_run(agent)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(agent, loop, provider, stream):
    pydantic_ai = pytest.importorskip("pydantic_ai")
    forecaster = pydantic_ai.Agent(f"{provider}:local", tools=[weather], output_type=Report)

    async def run():
        if not stream:
            return (await forecaster.run(QUESTION)).output
        async with forecaster.run_stream(QUESTION) as result:
            return await result.get_output()

    agent.script.say(CALL, "Now I know.\n</think>\n\n" + call_text("final_result", sunny=True))
    assert loop.run(run()) == Report(sunny=True) and tool_was_run(agent)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_langchain(agent, api, stream):
    create_agent = pytest.importorskip("langchain.agents").create_agent
    if api == "messages":
        model = pytest.importorskip("langchain_anthropic").ChatAnthropic(model="local", streaming=stream)
    else:
        chat_openai = pytest.importorskip("langchain_openai").ChatOpenAI
        model = chat_openai(model="local", streaming=stream, use_responses_api=api == "responses")
    agent.script.say(CALL, ANSWER, REPORT)
    result = create_agent(model, [weather]).invoke({"messages": [("user", QUESTION)]})
    assert result["messages"][-1].text == "It is sunny." and tool_was_run(agent)
    assert model.with_structured_output(Report, method="json_schema").invoke(QUESTION) == Report(sunny=True)
