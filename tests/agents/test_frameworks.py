"""Each framework runs a tool and gets a typed output, with nothing changed but its base URL, OPENAI_BASE_URL.

They are imported in their tests, since each takes seconds.
"""

import asyncio
import json

import pytest
from pydantic import BaseModel

QUESTION = "How warm are Paris and Rome?"
RESULTS = ["21 degrees in Paris", "21 degrees in Rome"]


class Weather(BaseModel):
    city: str
    degrees: int


EXPECTED = Weather(city="Paris", degrees=21)


def get_weather(city: str) -> str:
    """Tells the weather in a city.

    Args:
        city: The city's name.
    """
    return f"21 degrees in {city}"


@pytest.fixture(autouse=True)
def check_receipts(server):
    """The tool's results must have reached the model, and every answer must verify."""
    before = len(server.receipts())
    yield
    receipts = server.receipts()[before:]
    prompts = json.dumps([receipt["prompt"] for receipt in receipts])
    assert all(result in prompts for result in RESULTS)
    assert server.verdict("\n".join(map(json.dumps, receipts))) == "identical"


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(use_responses_api):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model, weather = ChatOpenAI(model="any", use_responses_api=use_responses_api), tool(get_weather)
    first, *rest = model.bind_tools([weather]).stream(QUESTION)
    answer = sum(rest, first)
    conversation = [QUESTION, answer, *(weather.invoke(call) for call in answer.tool_calls)]
    assert model.with_structured_output(Weather).invoke(conversation) == EXPECTED


def test_litellm():
    import litellm

    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}]
    messages = [{"role": "user", "content": QUESTION}]
    answer = litellm.completion("openai/any", messages, tools=tools, tool_choice="auto").choices[0].message
    messages.append(answer)
    for call in answer.tool_calls:
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    typed = litellm.completion("openai/any", messages, tools=tools, response_format=Weather).choices[0].message
    assert Weather.model_validate_json(typed.content) == EXPECTED


def test_the_agents_sdk():
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Forecaster", instructions="Be brief.", tools=[function_tool(get_weather)], output_type=Weather)

    async def run():
        whole, streamed = await Runner.run(agent, QUESTION), Runner.run_streamed(agent, QUESTION)
        events = [event async for event in streamed.stream_events()]
        assert sum(getattr(event, "name", "") == "tool_output" for event in events) == len(RESULTS)
        assert whole.final_output == streamed.final_output == EXPECTED

    asyncio.run(run())


@pytest.mark.parametrize("provider", ["openai-responses", "openai-chat"])
def test_pydantic_ai(provider):
    from pydantic_ai import Agent

    agent = Agent(f"{provider}:any", tools=[get_weather], output_type=Weather)
    assert asyncio.run(agent.run(QUESTION)).output == EXPECTED


def test_inspect_ai(tmp_path, monkeypatch):
    import inspect_ai
    from inspect_ai.dataset import Sample
    from inspect_ai.model import GenerateConfig, ResponseSchema
    from inspect_ai.solver import generate, use_tools
    from inspect_ai.tool import ToolDef
    from inspect_ai.util import json_schema

    async def execute(city: str) -> str:
        return get_weather(city)

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    tool = ToolDef(execute, name="get_weather", description="Tells the weather.", parameters={"city": "Its name."})
    config = GenerateConfig(response_schema=ResponseSchema(name="weather", json_schema=json_schema(Weather)))
    task = inspect_ai.Task([Sample(QUESTION)], solver=[use_tools(tool), generate()], config=config)
    [log] = inspect_ai.eval(task, model="openai/any", log_dir=str(tmp_path), display="none", max_retries=0)
    assert log.status == "success", log.error
    assert Weather.model_validate_json(log.samples[0].output.completion) == EXPECTED
