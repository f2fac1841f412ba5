"""Pydantic AI's own instrumentation, the real SDK and exporter, and a real `serve`. Only the model is scripted."""

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from pydantic_ai import Agent, UsageLimitExceeded, UsageLimits
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.instrumented import InstrumentationSettings

from tests.support.commands import eventually
from tests.support.serve import Serve


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Serve(tmp_path_factory.mktemp("serve")) as running:
        yield running


@pytest.fixture
def provider(server):
    provider = TracerProvider(resource=Resource({"service.name": "orders"}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{server.url}/v1/traces", timeout=120)))
    yield provider
    provider.shutdown()


def agent_on(model, provider, *, include_content):
    agent = Agent(FunctionModel(model), name="clerk")
    agent.instrument = InstrumentationSettings(tracer_provider=provider, include_content=include_content)

    @agent.tool_plain
    def find_order(number: int) -> str:
        return "No such order."

    return agent


def kinds(server, session_id):
    return sorted(alert["kind"] for alert in server.alerts(f"session_id={session_id}"))


async def test_a_loop_is_paged_while_the_agent_still_runs(server, provider):
    def model(messages, _):
        if len(messages) == 15:
            provider.force_flush()
            assert eventually(lambda: kinds(server, "looping")) == ["stuck_in_loop"]
        return ModelResponse([ToolCallPart("find_order", {"number": 7})])

    agent = agent_on(model, provider, include_content=True)
    with pytest.raises(UsageLimitExceeded):
        await agent.run("Where is order 7?", conversation_id="looping", usage_limits=UsageLimits(request_limit=9))
    provider.force_flush()
    eventually(lambda: kinds(server, "looping") == ["budget_exhausted", "stuck_in_loop"])
    assert {alert["task_type"] for alert in server.alerts("session_id=looping")} == {"orders"}


async def test_a_healthy_run_without_content_is_counted_and_not_paged(server, provider):
    def model(messages, _):
        step = len(messages) // 2
        return ModelResponse([ToolCallPart("find_order", {"number": step}) if step < 12 else TextPart("None found.")])

    await agent_on(model, provider, include_content=False).run("Check them all", conversation_id="healthy")
    provider.force_flush()
    session = server.get("/v1/sessions/healthy")
    assert (session["usage"]["turns"], session["usage"]["tool_calls"], session["outcome"]) == (13, 12, "completed")
    assert kinds(server, "healthy") == []
