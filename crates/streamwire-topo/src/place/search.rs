//! Looks for the best choice: simulated annealing from several seeds, and then a descent.

use fastrand::Rng;

use super::cost::{Cost, Estimator};
use super::model::{Choice, Model};
use super::moves::{self, MAX_LEVEL};
use super::seeds;

/// The [effort](Estimator::effort) of the annealing. The descent may take a third as much again.
const BUDGET: usize = 48_000_000;
/// The weight of the load in the final score, where it only breaks ties.
const TIE: f64 = 1e-4;
/// From the first step of a run to the last: the relative loss that is taken about once in three times.
const TEMPERATURES: [f64; 2] = [0.1, 1e-4];
/// Likewise, the weight of the load, which leads over the plateaus where only the busiest resource counts.
const WEIGHTS: [f64; 2] = [0.5, 0.01];

struct Search<'a, 'm> {
    model: &'m Model<'a>,
    estimator: Estimator<'a, 'm>,
    best: (Choice, f64),
}

pub(super) fn best(model: &Model<'_>) -> Choice {
    let seeds = seeds::all(model);
    let mut search =
        Search { model, estimator: Estimator::new(model), best: (seeds[0].clone(), f64::INFINITY) };
    let mut rated: Vec<_> = seeds.into_iter().map(|seed| search.with_best_level(seed)).collect();
    rated.sort_by(|a, b| a.1.total_cmp(&b.1));
    rated.dedup_by(|a, b| a.0 == b.0);

    // A small problem gets many short runs, and a large one a few that share the budget.
    let options: usize = model.eligible.iter().map(Vec::len).sum();
    let (runs, mut random) = ((600 / options).clamp(2, 12), Rng::with_seed(0));
    for (seed, _) in rated.iter().cycle().take(runs) {
        search.anneal(seed.clone(), 100 * options, BUDGET / runs, &mut random);
    }
    search.descend(search.estimator.effort + BUDGET / 3);
    search.best.0
}

impl Search<'_, '_> {
    /// Estimates a choice, and keeps it if it is the best so far.
    fn rate(&mut self, choice: &Choice) -> Cost {
        let cost = self.estimator.estimate(choice);
        if cost.score(TIE) < self.best.1 - 1e-10 {
            self.best = (choice.clone(), cost.score(TIE));
        }
        cost
    }

    /// Tries each level, the same for all graphs.
    fn with_best_level(&mut self, choice: Choice) -> (Choice, f64) {
        let mut best = (choice, f64::INFINITY);
        for level in (0..=MAX_LEVEL).step_by(2) {
            let next = Choice { levels: vec![level; best.0.levels.len()], ..best.0.clone() };
            let score = self.rate(&next).score(TIE);
            if score <= best.1 {
                best = (next, score);
            }
        }
        best
    }

    fn anneal(&mut self, mut choice: Choice, steps: usize, budget: usize, random: &mut Rng) {
        let (start, mut cost) = (self.estimator.effort, self.rate(&choice));
        // With many stages, one move changes the time less.
        let scale = (6.0 / self.model.stages.len() as f64).min(1.0);
        for step in 0..steps {
            let progress =
                (step as f64 / steps as f64).max((self.estimator.effort - start) as f64 / budget as f64);
            if progress >= 1.0 {
                break;
            }
            let next = moves::neighbour(self.model, &choice, random);
            self.estimator.effort += choice.devices.len();
            if next != choice {
                let [temperature, weight] =
                    [TEMPERATURES, WEIGHTS].map(|[first, last]| first * (last / first).powf(progress));
                let next_cost = self.rate(&next);
                if next_cost.score(weight) - cost.score(weight) <= -scale * temperature * random.f64().ln() {
                    (choice, cost) = (next, next_cost);
                }
            }
        }
    }

    /// Takes every single change that improves the best choice, until none does or the effort reaches `limit`.
    fn descend(&mut self, limit: usize) {
        let model = self.model;
        let mut before = f64::INFINITY;
        while self.best.1 < std::mem::replace(&mut before, self.best.1) {
            let mut attempt = |change: &dyn Fn(&Choice) -> Choice| {
                if self.estimator.effort < limit {
                    self.rate(&change(&self.best.0));
                }
            };
            let with = |stage: usize, set: &dyn Fn(&[usize]) -> Vec<usize>, best: &Choice| {
                let mut next = best.clone();
                moves::assign(model, &mut next, stage, &set(&best.devices[stage]));
                next
            };
            for (graph, level) in
                (0..model.graphs.len()).flat_map(|graph| (0..=MAX_LEVEL).map(move |level| (graph, level)))
            {
                attempt(&|best| {
                    let mut next = best.clone();
                    next.levels[graph] = level;
                    next
                });
            }
            for (stage, eligible) in model.eligible.iter().enumerate() {
                for &device in eligible {
                    attempt(&|best| with(stage, &|_| vec![device], best));
                    if model.stages[stage].split {
                        attempt(&|best| with(stage, &|set| moves::toggled(set, device), best));
                    }
                }
            }
            for (a, b) in (0..model.devices.len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
                attempt(&|best| moves::exchanged(model, best, a, b));
            }
        }
    }
}
