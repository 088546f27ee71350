"""The tables and plots of docs/performance.md, by name."""

from . import on_gpu, on_host

ON_GPU = (
    on_gpu.messages,
    on_gpu.pool,
    on_gpu.solver,
    on_gpu.graphs,
    on_gpu.also,
    on_gpu.regions,
    on_gpu.python,
    on_gpu.tcp,
    on_gpu.scaling_gpu,
    on_gpu.thresholds_gpu,
    on_gpu.tracing_gpu,
)
ON_HOST = (
    on_host.host,
    on_host.partitions,
    on_host.python_host,
    on_host.tcp_host,
    on_host.scaling,
    on_host.solver_host,
    on_host.thresholds,
    on_host.start_up,
    on_host.at_rest,
    on_host.tracing,
)
SECTIONS = {make.__name__.replace("_", "-"): make() for make in (*ON_GPU, *ON_HOST)}
