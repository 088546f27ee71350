//! Calls that a case makes several times, either anew or by replaying a graph.

use streamwire::Graph;

use super::{Order, Outcome, Rank};

pub struct Repeated<'a, F> {
    rank: &'a Rank<'a>,
    order: Order,
    calls: F,
    graph: Option<Graph>,
}

impl<'a, F: Fn(Order) -> Outcome> Repeated<'a, F> {
    /// Calls that are captured are on the CUDA stream, whatever `order` is.
    pub fn new(rank: &'a Rank<'a>, order: Order, captures: bool, calls: F) -> Outcome<Self> {
        let order = if captures { Order::Cuda } else { order };
        let graph = captures.then(|| Graph::capture(&rank.gpu().stream, || calls(order))).transpose()?;
        Ok(Self { rank, order, calls, graph })
    }

    /// Runs them to their end. The ranks meet before and after, so that none allocates beside a parked stream.
    pub fn run(&self) -> Outcome {
        self.rank.side.meet()?;
        match &self.graph {
            Some(graph) => graph.launch(&self.rank.gpu().stream)?,
            None => (self.calls)(self.order)?,
        }
        self.rank.drain(self.order)?;
        self.rank.side.meet()
    }
}
