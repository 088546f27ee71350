//! `init` under launchers that give their ranks only variables. The tests set those themselves.

mod support;

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use support::{JACOBI, Port, Running, Scene, eventually, listeners};

/// Makes the variables of a rank in a job of some size.
type Launcher<'a> = &'a dyn Fn(usize, usize) -> String;

fn torchrun(rank: usize, size: usize) -> String {
    format!("RANK={rank} WORLD_SIZE={size} LOCAL_WORLD_SIZE={size} MASTER_ADDR=127.0.0.1 MASTER_PORT=29500")
}

fn srun(rank: usize, size: usize) -> String {
    format!(
        "SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=localhost SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS={size}"
    )
}

/// Runs `test` for each launcher on one host, and for each with ranks that take themselves to be on several.
fn under_each(test: impl Fn(&Scene, Launcher)) {
    let port = Port::reserve();
    let number = port.address.port();
    let spread_torchrun =
        |rank, size| format!("{} LOCAL_WORLD_SIZE=1 STREAMWIRE_RENDEZVOUS={number}", torchrun(rank, size));
    let spread_srun = |rank, size| {
        format!("{} SLURM_STEP_NODELIST=127.0.0.[1-2] SLURM_STEP_RESV_PORTS={number}", srun(rank, size))
    };
    for launcher in [&torchrun as Launcher, &srun, &spread_torchrun, &spread_srun] {
        test(&Scene::new(), launcher);
    }
}

fn jacobi(scene: &Scene, variables: String) -> Running {
    scene.start(&format!("{variables} @ {JACOBI}"))
}

#[test]
fn the_ranks_form_one_job() {
    let checksum = Scene::new().checksum();
    under_each(|scene, launcher| {
        let [third, second, first] = [2, 1, 0].map(|rank| jacobi(scene, launcher(rank, 3)));
        let report = first.report();
        assert_eq!((&report["ranks"], &report["checksum"]), (&3.into(), &checksum));
        assert_eq!([second, third].map(|rank| rank.ends(0, &[])), ["", ""]);
    });
}

#[test]
fn each_call_of_init_forms_a_job() {
    const NAME: &str = "each_call_of_init_forms_a_job";
    if std::env::var_os("AS_RANK").is_some() {
        for (call, comm) in [(); 5].map(|()| streamwire::init().unwrap()).into_iter().enumerate() {
            let mut heard = [0];
            comm.send(&[call], (comm.rank() + 1) % 3, 0).unwrap();
            comm.recv(&mut heard, (comm.rank() + 2) % 3, 0).unwrap();
            assert_eq!((heard, comm.size()), ([call], 3));
            comm.close().unwrap();
        }
        return;
    }
    under_each(|scene, launcher| {
        let program = std::env::current_exe().unwrap();
        let start = |rank| {
            scene.start(&format!("{} AS_RANK=1 {} --exact {NAME}", launcher(rank, 3), program.display()))
        };
        [0, 1, 2].map(start).into_iter().for_each(|rank| assert!(rank.ends(0, &[]).contains("1 passed")));
    });
}

#[test]
fn ranks_that_never_arrive_are_named() {
    under_each(|scene, launcher| {
        let hasty = |rank| jacobi(scene, format!("{} STREAMWIRE_INIT_TIMEOUT=0.3", launcher(rank, 4)));
        hasty(1).ends(1, &["rank 0 did not join", "(tried "]);
        hasty(0).ends(1, &["ranks 1-3 did not join"]);
    });
    let scene = Scene::new();
    let ranks = [(0, 60), (2, 3)]
        .map(|(rank, limit)| jacobi(&scene, format!("{} STREAMWIRE_INIT_TIMEOUT={limit}", srun(rank, 4))));
    ranks.into_iter().for_each(|rank| _ = rank.ends(1, &["ranks 1, 3 did not join"]));
}

#[test]
fn ranks_that_disagree_all_say_why() {
    under_each(|scene, launcher| {
        let meet = |ranks: &[(usize, usize)], words| {
            let started: Vec<_> =
                ranks.iter().map(|&(rank, size)| jacobi(scene, launcher(rank, size))).collect();
            started.into_iter().for_each(|rank| _ = rank.ends(1, &[words]));
        };
        meet(&[(0, 3), (1, 3), (1, 3)], "both claim rank 1");
        meet(&[(0, 2), (0, 2)], "both claim rank 0");
        meet(&[(0, 2), (1, 3)], "rank 0 counts 2 ranks, but rank 1");
    });
}

#[test]
fn ranks_on_one_host_need_no_port_and_no_secret() {
    for launcher in [torchrun, srun] {
        let scene = Scene::new();
        let killed = jacobi(&scene, launcher(0, 2));
        let place = eventually(|| scene.folders().into_iter().find(|folder| folder.join("meeting").exists()));
        assert_eq!(listeners(killed.id()), []);
        drop(killed);
        // Its socket is in the way.
        [1, 0]
            .map(|rank| jacobi(&scene, launcher(rank, 2)))
            .into_iter()
            .for_each(|rank| _ = rank.ends(0, &[]));
        scene.assert_no_folder();
        assert!(!scene.path().join(".streamwire").exists());

        fs::create_dir(&place).unwrap();
        fs::set_permissions(place, Permissions::from_mode(0o777)).unwrap();
        jacobi(&scene, launcher(1, 2)).ends(1, &["is not a private directory"]);
    }
}

#[test]
fn only_ranks_of_the_same_attempt_with_the_secret_get_in() {
    let (scene, port) = (Scene::new(), Port::reserve());
    let rank = |rank, extras| {
        jacobi(&scene, format!("{} STREAMWIRE_RENDEZVOUS={} {extras}", torchrun(rank, 2), port.address))
    };
    let first = rank(0, "");
    rank(1, "STREAMWIRE_SECRET=wrong").ends(1, &["it has a different secret"]);
    rank(1, "TORCHELASTIC_RESTART_COUNT=1 STREAMWIRE_INIT_TIMEOUT=2").ends(1, &["it belongs to another job"]);
    rank(1, "").ends(0, &[]);
    first.ends(0, &["it has a different secret"]);

    let _occupant = TcpListener::bind(port.address).unwrap();
    rank(0, "").ends(1, &["in use", "STREAMWIRE_RENDEZVOUS"]);
}

#[test]
fn a_useless_launcher_is_refused_and_a_batch_script_starts_its_own_ranks() {
    let scene = Scene::new();
    for variables in ["PMI_RANK=0 PMI_SIZE=2 MPI_LOCALRANKID=0", "RANK=0 WORLD_SIZE=2"] {
        assert_eq!(jacobi(&scene, variables.into()).ends(1, &["`join` with an allgather"]), "");
    }
    assert_eq!(jacobi(&scene, "SLURM_JOB_ID=1 SLURM_PROCID=0 SLURM_NTASKS=8".into()).report()["ranks"], 2);
    assert_eq!(scene.start(&format!("{} @ run -n 3 @ {JACOBI}", srun(1, 2))).report()["ranks"], 3);
}
