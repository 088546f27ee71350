//! Plain choices for the search to start from.

use std::rc::Rc;

use super::model::{Choice, Model};

/// Neither few nor many chunks.
const LEVEL: u32 = 6;

pub(super) fn all(model: &Model<'_>) -> Vec<Choice> {
    let mut strongest: Vec<_> = (0..model.devices.len()).collect();
    strongest.sort_by(|&a, &b| model.devices[b].speed.total_cmp(&model.devices[a].speed));
    let (merged, balanced) = (merged(model, &strongest), balanced(model, &strongest));
    let seeds = [
        in_runs(model, &strongest, &balanced),
        split(model, &merged),
        split(model, &balanced),
        merged,
        balanced,
    ];
    let choice = |devices| Choice { devices, levels: vec![LEVEL; model.graphs.len()] };
    seeds.into_iter().map(choice).collect()
}

fn allowed<'a>(model: &'a Model<'_>, stage: usize, devices: &'a [usize]) -> impl Iterator<Item = usize> + 'a {
    devices.iter().copied().filter(move |device| model.eligible[stage].binary_search(device).is_ok())
}

/// Every stage on the strongest device that it can have.
fn merged(model: &Model<'_>, strongest: &[usize]) -> Vec<Rc<[usize]>> {
    (0..model.stages.len()).map(|stage| allowed(model, stage, strongest).take(1).collect()).collect()
}

/// The heaviest stage first, each where it fits and would finish soonest.
fn balanced(model: &Model<'_>, strongest: &[usize]) -> Vec<Rc<[usize]>> {
    let mut heaviest: Vec<_> = (0..model.stages.len()).collect();
    heaviest.sort_by(|&a, &b| model.stages[b].work.total_cmp(&model.stages[a].work));
    let (mut work, mut bytes) = (vec![0.0; strongest.len()], vec![0u64; strongest.len()]);
    let mut chosen = vec![Rc::default(); heaviest.len()];
    for position in heaviest {
        let stage = model.stages[position];
        let finish = |&device: &usize| {
            let room = model.topology.nodes[model.devices[device].memory].room().unwrap_or(u64::MAX);
            (
                bytes[device].saturating_add(stage.memory) > room,
                ((work[device] + stage.work) / model.devices[device].speed).to_bits(),
            )
        };
        let device = allowed(model, position, strongest).min_by_key(finish).unwrap_or_default();
        (work[device], bytes[device]) =
            (work[device] + stage.work, bytes[device].saturating_add(stage.memory));
        chosen[position] = Rc::from([device]);
    }
    chosen
}

/// Runs of neighbouring stages on the devices of the strongest kind, with work in proportion to their speeds.
fn in_runs(model: &Model<'_>, strongest: &[usize], otherwise: &[Rc<[usize]>]) -> Vec<Rc<[usize]>> {
    let devices = alike(model, strongest.iter().copied(), strongest[0]);
    let speed: f64 = devices.iter().map(|&device| model.devices[device].speed).sum();
    let fair = model.stages.iter().map(|stage| stage.work).sum::<f64>() / speed;
    let (mut at, mut owed) = (0, fair * model.devices[devices[0]].speed);
    let place = |(position, stage): (usize, &&super::Stage)| {
        if owed < stage.work / 2.0 && at + 1 < devices.len() {
            at += 1;
            owed += fair * model.devices[devices[at]].speed;
        }
        owed -= stage.work;
        allowed(model, position, &devices[at..=at])
            .next()
            .map_or_else(|| otherwise[position].clone(), |device| Rc::from([device]))
    };
    model.stages.iter().enumerate().map(place).collect()
}

/// Each stage that can be split over all devices of the kind that it has in `whole`.
fn split(model: &Model<'_>, whole: &[Rc<[usize]>]) -> Vec<Rc<[usize]>> {
    let widen = |(stage, set): (usize, &Rc<[usize]>)| match model.stages[stage].split {
        true => alike(model, model.eligible[stage].iter().copied(), set[0]).into(),
        false => set.clone(),
    };
    whole.iter().enumerate().map(widen).collect()
}

/// Those of `devices` that are of the same kind as `like`.
pub(super) fn alike(model: &Model<'_>, devices: impl Iterator<Item = usize>, like: usize) -> Vec<usize> {
    devices.filter(|&device| model.devices[device].is_gpu == model.devices[like].is_gpu).collect()
}
