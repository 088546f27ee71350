//! Times the links of the live machine.

mod gpu;
mod host;

use std::thread;

use crate::cuda;
use crate::error::{Error, Result};
use crate::graph::Topology;
use crate::node::{Figure, Kind, LinkKind};
use crate::route::Route;

/// What was timed from one node to another.
struct Timing {
    from: usize,
    to: usize,
    /// The kind of the link that the figures say most about, and whether that is the last of its kind on the route.
    link: (LinkKind, bool),
    bandwidth: f64,
    latency: Option<f64>,
}

impl Topology {
    /// Times the live machine's links: between CPUs and memories, and to, from, within and between the GPUs that CUDA
    /// sees. It starts CUDA, and takes a fraction of a second for each. What cannot be timed gets a note.
    pub fn measure(&mut self) -> Result<()> {
        self.require_live("measured")?;
        let mut timings = Vec::new();
        let mut failures = Vec::new();
        let mut run = |what: String, probe: &(dyn Fn() -> Result<Vec<Timing>> + Sync)| {
            // A probe pins its thread, and changes its CUDA context.
            match thread::scope(|scope| scope.spawn(probe).join())
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            {
                Ok(found) => timings.extend(found),
                Err(error) => failures.push(format!("{what} was not measured: {error}.")),
            }
        };
        let id = |node: usize| &self.nodes[node].id;
        for cpu in self.indices(Kind::Cpu).filter(|&cpu| !self.nodes[cpu].cores.is_empty()) {
            let own = self.neighbours(cpu, Kind::Memory).map(|memory| (memory, LinkKind::Memory));
            let far = self.neighbours(cpu, Kind::Cpu).filter_map(|other| {
                self.host_memory(other)
                    .filter(|&memory| self.link_between(cpu, memory, LinkKind::Memory).is_none())
            });
            for (memory, kind) in own.chain(far.map(|memory| (memory, LinkKind::Cpu))) {
                if self.nodes[memory].numa.is_some() && self.nodes[memory].room() != Some(0) {
                    run(format!("The way from {} to {}", id(cpu), id(memory)), &|| {
                        host::time(self, cpu, memory, kind)
                    });
                }
            }
        }
        let mut gpus = Vec::new();
        for gpu in self.indices(Kind::Gpu) {
            let ordinal =
                cuda::ordinal(&self.nodes[gpu]).ok_or_else(|| Error::invalid("CUDA does not see it"));
            run(id(gpu).clone(), &|| gpu::time(self, (gpu, ordinal.clone()?)));
            gpus.extend(ordinal.map(|ordinal| (gpu, ordinal)));
        }
        for (from, to) in gpus.iter().flat_map(|&from| gpus.iter().map(move |&to| (from, to))) {
            let is_direct =
                |route: Route| route.links.iter().all(|&(link, _)| self.links[link].kind == LinkKind::Nvlink);
            if from != to && self.route(id(from.0), id(to.0)).is_ok_and(is_direct) {
                run(format!("The way from {} to {}", id(from.0), id(to.0)), &|| gpu::time_peers(from, to));
            }
        }
        failures.into_iter().for_each(|failure| self.note(failure));
        self.record(&timings)
    }

    /// Gives each timing to its link. The route's other links have shown that they carry at least as much.
    fn record(&mut self, timings: &[Timing]) -> Result<()> {
        let route = |timing: &Timing| self.route(&self.nodes[timing.from].id, &self.nodes[timing.to].id);
        let routes = timings.iter().map(route).collect::<Result<Vec<_>>>()?;
        for (timing, route) in timings.iter().zip(&routes) {
            let (kind, is_last) = timing.link;
            // Where a CPU has NVLink, that is what was timed.
            let fabric = route.links.iter().any(|&(link, _)| self.links[link].kind == LinkKind::Nvlink);
            let kind = if fabric && kind == LinkKind::Pcie { LinkKind::Nvlink } else { kind };
            let mut of_kind =
                route.links.iter().map(|&(link, _)| &self.links[link]).filter(|link| link.kind == kind);
            let chosen = if is_last { of_kind.next_back() } else { of_kind.next() };
            let Some(chosen) = chosen.cloned() else { continue };
            for &(link, share) in &route.links {
                let link = &mut self.links[link];
                if link.kind == kind && if is_last { link.to == chosen.to } else { link.from == chosen.from }
                {
                    link.bandwidth = Figure::measured(timing.bandwidth * share);
                    let elsewhere = route.latency - link.latency.value;
                    link.latency = timing
                        .latency
                        .map_or(link.latency, |total| Figure::measured((total - elsewhere).max(0.0)));
                }
            }
        }
        for (timing, route) in timings.iter().zip(&routes) {
            for &(link, share) in &route.links {
                if self.links[link].bandwidth.value < timing.bandwidth * share {
                    self.links[link].bandwidth = Figure::measured(timing.bandwidth * share);
                }
            }
        }
        Ok(())
    }
}

/// The least of a few timings, in seconds, after one that warms up.
fn best_of<E>(mut work: impl FnMut() -> Result<(), E>) -> Result<f64, E> {
    work()?;
    (0..3).try_fold(f64::INFINITY, |best, _| {
        let start = std::time::Instant::now();
        work().map(|()| best.min(start.elapsed().as_secs_f64()))
    })
}
