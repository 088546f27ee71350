//! Jobs that end badly, under each way of starting them: who is told what, and that nothing stays.
//!
//! A test's ranks are this program again, running that test with `WAY` set.

mod support;

use std::path::Path;
use std::time::Duration;
use std::{env, fs, process, thread};

use rustix::process::Signal;
use streamwire::{Comm, ErrorKind};
use support::{JACOBI, Port, Running, Scene, eventually, family, is_gone, kill};

/// The command line that runs the current test again.
fn again() -> String {
    let test = thread::current().name().unwrap().to_owned();
    format!("{} --exact {test} --nocapture", env::current_exe().unwrap().display())
}

/// The ranks of a job that has no keeper.
fn start<const N: usize>(scene: &Scene, way: &str, port: &Port) -> [Running; N] {
    std::array::from_fn(|rank| {
        let torchrun = format!("RANK={rank} WORLD_SIZE={N} MASTER_ADDR=127.0.0.1 MASTER_PORT=29500");
        let variables = match way {
            "one-host" => format!("{torchrun} LOCAL_WORLD_SIZE={N}"),
            "several-hosts" => format!("{torchrun} STREAMWIRE_RENDEZVOUS={}", port.address),
            _ => format!("NUMBER={rank} COUNT={N} ADDRESS={}", port.address),
        };
        scene.start(&format!("WAY={way} {variables} {}", again()))
    })
}

/// Joins the job, if this process is a rank.
fn as_rank() -> Option<Comm> {
    let (way, number) = (env::var("WAY").ok()?, |name| env::var(name).unwrap().parse::<usize>().unwrap());
    let (address, mut round) = (env::var("ADDRESS").unwrap_or_default(), 0);
    let joined = match way.as_str() {
        "listen" if number("NUMBER") == 0 => streamwire::listen(&address, None).unwrap().accept(),
        "listen" => streamwire::connect(&address, None),
        "join" => streamwire::join(number("NUMBER"), number("COUNT"), |mine, all| {
            round += 1;
            fs::write(format!("said.{round}.{}", number("NUMBER")), mine)?;
            for (rank, theirs) in all.chunks_mut(mine.len()).enumerate() {
                let whole =
                    || fs::read(format!("said.{round}.{rank}")).ok().filter(|it| it.len() == mine.len());
                theirs.copy_from_slice(&eventually(whole));
            }
            Ok(())
        }),
        _ => streamwire::init(),
    };
    Some(joined.unwrap())
}

fn appears(path: impl AsRef<Path>) {
    eventually(|| path.as_ref().exists().then_some(()));
}

fn all_go(pids: &[u32]) {
    eventually(|| pids.iter().all(|&pid| is_gone(pid)).then_some(()));
}

#[test]
fn ranks_that_are_killed_at_once_leave_nothing() {
    if let Some(comm) = as_rank() {
        comm.barrier().unwrap();
        fs::write(format!("joined.{}", comm.rank()), "").unwrap();
        return appears("never");
    }
    for way in ["one-host", "several-hosts", "join", "listen"] {
        let (scene, port) = (Scene::new(), Port::reserve());
        let ranks = start::<2>(&scene, way, &port);
        (0..2).for_each(|rank| appears(scene.path().join(format!("joined.{rank}"))));
        let processes: Vec<_> = ranks.iter().flat_map(|rank| family(rank.id())).collect();
        for signal in [Signal::STOP, Signal::KILL] {
            ranks.iter().for_each(|rank| kill(rank.id(), signal));
        }
        all_go(&processes);
        scene.assert_no_folder();
    }
}

#[test]
fn a_rank_that_died_is_told_from_one_that_closed_though_neither_had_spoken() {
    if let Some(comm) = as_rank() {
        match comm.rank() {
            1 => return comm.close().unwrap(),
            2 => process::abort(),
            _ => appears("go"),
        }
        let [closed, died] = [1, 2].map(|peer| comm.recv(&mut [0u8], peer, 0).unwrap_err());
        assert_eq!([closed.kind(), died.kind()], [ErrorKind::PeerLost; 2]);
        assert!(closed.to_string().contains("rank 1 has closed"), "{closed}");
        assert!(died.to_string().contains("rank 2 has died"), "{died}");
        return;
    }
    for way in ["one-host", "several-hosts", "join"] {
        let (scene, port) = (Scene::new(), Port::reserve());
        let [first, second, third] = start(&scene, way, &port);
        all_go(&[second.id(), third.id()]);
        scene.go();
        assert!(first.ends(0, &[]).contains("1 passed"));
        scene.assert_no_folder();
    }
}

#[test]
fn a_death_at_any_moment_of_init_is_named_to_the_survivors() {
    if let Ok(delay) = env::var("WAY") {
        let rank = env::var("STREAMWIRE_RANK").unwrap();
        if rank == "1" {
            appears("ready.0");
            appears("ready.2");
            thread::spawn(move || {
                thread::sleep(Duration::from_micros(delay.parse().unwrap()));
                kill(process::id(), Signal::KILL);
            });
            let _joined = streamwire::init();
            return appears("never");
        }
        fs::write(format!("ready.{rank}"), "").unwrap();
        let error = streamwire::init().and_then(|comm| comm.recv(&mut [0u8], 1, 0)).unwrap_err();
        assert!(error.kind() == ErrorKind::PeerLost && error.to_string().contains("rank 1 "), "{error}");
        return;
    }
    for delay in (0..16).map(|step| 30 * step * step) {
        let scene = Scene::new();
        let job = scene.start(&format!("WAY={delay} @ run -n 3 --keep-going {}", again()));
        let output = job.ends(137, &["rank 1 failed first: it was killed by SIGKILL"]);
        assert_eq!(output.matches("1 passed").count(), 2, "{output}");
        scene.assert_no_folder();
    }
}

#[test]
fn a_meeting_place_goes_with_its_last_rank_or_else_with_the_next_job() {
    let scene = Scene::new();
    let rank = |rank, port, more| {
        let job = format!("WORLD_SIZE=3 LOCAL_WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT={port}");
        scene.start(&format!("RANK={rank} {job} {more} @ {JACOBI}"))
    };
    let waiting = rank(0, 1, "");
    let place = eventually(|| scene.folders().into_iter().find(|folder| folder.join("meeting").exists()));
    rank(1, 2, "STREAMWIRE_INIT_TIMEOUT=0.1").ends(1, &["rank 0 did not join"]);
    assert_eq!(scene.folders(), [place]);
    drop(waiting);
    rank(0, 2, "STREAMWIRE_INIT_TIMEOUT=0.1").ends(1, &["ranks 1-2 did not join"]);
    scene.assert_no_folder();

    let [victim, survivor] = [0, 1].map(|number| rank(number, 3, "STREAMWIRE_INIT_TIMEOUT=5"));
    thread::sleep(Duration::from_secs(1));
    drop(victim);
    survivor.ends(1, &["rank 0"]);
    scene.assert_no_folder();
}

#[test]
fn ranks_and_their_children_die_with_a_launcher_and_keeper_that_are_killed_together() {
    let scene = Scene::new();
    let job = scene.start_script("@ run -n 2", "trap '' IO HUP TERM; sleep 600 & idle");
    let keeper = [0, 1].map(|rank| scene.keeper_of(rank))[0];
    scene.start("@ run -n 1 true").ends(0, &[]);
    assert_eq!(scene.folders().len(), 1, "a job that is running keeps its directory");

    let processes = family(job.id());
    assert!(processes.len() >= 6);
    for signal in [Signal::STOP, Signal::KILL] {
        [job.id(), keeper].into_iter().for_each(|pid| kill(pid, signal));
    }
    all_go(&processes);
    scene.start("@ run -n 1 true").ends(0, &[]);
    scene.assert_no_folder();
}

#[test]
fn nothing_stays_on_any_node_whoever_is_killed() {
    for victims in ["ranks", "launchers", "keepers"] {
        let (scene, port) = (Scene::new(), Port::reserve());
        let nodes = [0, 1].map(|node| {
            let line = format!("@ run -n 1 --nodes 2 --node-rank {node} --rendezvous {}", port.address);
            scene.start_script(&line, "setsid sleep 600 & idle")
        });
        let keepers = [0, 1].map(|rank| scene.keeper_of(rank));
        let processes: Vec<_> = nodes.iter().flat_map(|node| family(node.id())).collect();
        let pids = match victims {
            "ranks" => keepers.map(|keeper| family(keeper)[1]),
            "launchers" => nodes.each_ref().map(Running::id),
            _ => keepers,
        };
        for signal in [Signal::STOP, Signal::KILL] {
            pids.into_iter().for_each(|pid| kill(pid, signal));
        }
        all_go(&processes);
        scene.assert_no_folder();
    }
}
