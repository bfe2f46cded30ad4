import base64

import ray
from opentelemetry import trace

from rayconcile import Operator

operator = Operator("traced")
tracer = trace.get_tracer("author")


@ray.remote(num_cpus=0)
def score(password):
    with tracer.start_as_current_span("in the task"):
        pass
    raise ValueError(f"cannot log in with {password}")


@operator.controller("v1/ConfigMap", label_selector="traced")
async def traced(obj, ctx):
    password = base64.b64decode((await ctx.get("v1/Secret", "db"))["data"]["password"]).decode()
    with tracer.start_as_current_span("the author's", attributes={"dsn": f"db?{password}"}):
        ctx.log.info("scoring")
        if obj["data"]["ray"] == "yes":
            await ctx.results(score.options(resources={"far": 0.01}).remote(password))
        raise ValueError(f"cannot log in with {password}")


@operator.validator("v1/ConfigMap", label_selector="traced")
def check(obj, request):
    request.get("v1/Secret", "db")
