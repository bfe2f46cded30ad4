"""Maps with one checkpoint name, over objects that have no namespace. Each call prints a line."""

import functools

import ray

from rayconcile import Operator

operator = Operator("hosts")


@ray.remote
def work(verb, host):
    print(f"{verb} of {host} is at work", flush=True)
    return verb


def run(verb, ctx):
    [(_, done)] = ctx.map(functools.partial(work, verb), {1: "web-01"}, checkpoint="hosts")
    ctx.log.info("%s gave %s", verb, done)


@operator.controller("node.k8s.io/v1/RuntimeClass")
def install(obj, ctx):
    run("install", ctx)


@install.finalizer(name="example.com/hosts")
def uninstall(obj, ctx):
    run("uninstall", ctx)
