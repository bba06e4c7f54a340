"""Spans, steps and tags under torch.compile. Each case must compile to the same graphs as it does without them."""

import torch

import cclscope

CALLS = 3
# More than Dynamo compiles for one code object.
MANY = 12
kept = cclscope.span("inside")


def graphs_of(functions, fullgraph=True):
    """The size of each graph that the calls compile. A new number and name must not compile another."""
    sizes = []

    def backend(graph, inputs):
        sizes.append(len(graph.graph.nodes))
        return graph.forward

    torch._dynamo.reset()
    inputs = torch.ones(2)
    for function in functions:
        compiled = torch.compile(function, backend=backend, fullgraph=fullgraph)
        for number in range(CALLS):
            with cclscope.span("around"):
                assert torch.equal(compiled(inputs, number, f"layer {number}"), inputs.sin().cos())
    return sizes


def plain(inputs, number, name):
    return inputs.sin().cos()


def marked(inputs, number, name):
    cclscope.step(number)
    cclscope.tag(pp=number)
    with cclscope.span(name, microbatch=number, tensor=inputs):
        return inputs.sin().cos()


decorated = cclscope.span("inside")(plain)


def calls_decorated(inputs, number, name):
    return decorated(inputs, number, name)


def decorates(inputs, number, name):
    @cclscope.span("inside")
    def sine():
        return inputs.sin()

    return kept(torch.cos)(sine())


@cclscope.span("inside")
def sines(inputs):
    yield inputs.sin()


def iterates(inputs, number, name):
    return [each.cos() for each in sines(inputs)][0]


def plain_with_break(inputs, number, name):
    inputs = inputs.sin()
    torch._dynamo.graph_break()
    return inputs.cos()


def span_with_break(inputs, number, name):
    with cclscope.span("inside", microbatch=number):
        inputs = inputs.sin()
        torch._dynamo.graph_break()
        return inputs.cos()


@torch.compiler.disable(recursive=False)
def not_compiled(inputs):
    with cclscope.span("between graphs", tensor=inputs):
        pass


def span_between_graphs(inputs, number, name):
    inputs = inputs.sin()
    not_compiled(inputs)
    return inputs.cos()


whole = graphs_of([plain])
for case in (marked, decorated, calls_decorated, decorates, iterates):
    assert graphs_of([case]) == whole, case
different = [eval(f"lambda inputs, number, name, unused{index}=0: inputs.sin().cos()") for index in range(MANY)]
assert graphs_of(map(kept, different)) == whole * MANY
broken = graphs_of([plain_with_break], fullgraph=False)
for case in (span_with_break, kept(plain_with_break), span_between_graphs):
    assert graphs_of([case], fullgraph=False) == broken, case
print(len(whole), len(broken))
