//! Peers come and go at one listener. This is the process's only test, because it counts what the process holds.

use std::time::Duration;
use std::{env, fs, thread};

use streamwire::{Comm, Config, Device, ErrorKind, Listener, connect_with, listen_with};

const KEY: Option<&[u8]> = Some(b"swordfish");

fn on_host(name: &str) -> Config {
    let (mut config, limit) = (Config::from_env().unwrap(), Duration::from_secs(60));
    (config.device, config.host) = (Device::None, Some(name.into()));
    (config.timeout, config.init_timeout) = (Some(limit), limit);
    config
}

/// Has three peers connect at once and say who they are. One then closes, one dies, and one is left by the listener.
fn serve_three(listener: &Listener, config: &Config) {
    let visit = |id: u8| {
        let comm = connect_with(config, &listener.address().to_string(), KEY).unwrap();
        comm.send(&vec![id; 1 << 17], 0, 0).unwrap();
        let farewell = comm.recv(&mut [0u8], 0, 0);
        match id {
            0 => farewell.and_then(|_| comm.close()).unwrap(),
            1 => farewell.map(|_| comm.abort()).unwrap(),
            _ => assert_eq!(farewell.unwrap_err().kind(), ErrorKind::PeerLost),
        }
    };
    let identify = |comm: Comm| {
        let mut ids = vec![9u8; 1 << 17];
        comm.recv(&mut ids, 1, 0).unwrap();
        assert!(ids.iter().all(|&id| id == ids[0]));
        (ids[0], comm)
    };
    thread::scope(|scope| {
        let peers = [0, 1, 2].map(|id| scope.spawn(move || visit(id)));
        let mut comms = [(); 3].map(|()| listener.accept_timeout(config.init_timeout).unwrap()).map(identify);
        comms.sort_by_key(|(id, _)| *id);
        assert_eq!(comms.each_ref().map(|(id, _)| *id), [0, 1, 2]);
        for (_, comm) in &comms[..2] {
            comm.send(&[0u8], 1, 0).unwrap();
            assert_eq!(comm.recv(&mut [0u8], 1, 0).unwrap_err().kind(), ErrorKind::PeerLost);
        }
        drop(comms);
        peers.into_iter().for_each(|peer| peer.join().unwrap());
    });
}

/// The threads, descriptors, mapped memory files and socket folders.
fn holdings() -> [usize; 4] {
    let count = |folder: &std::path::Path| fs::read_dir(folder).unwrap().count();
    let mapped = fs::read_to_string("/proc/self/maps").unwrap().matches("/memfd:").count();
    [count("/proc/self/task".as_ref()), count("/proc/self/fd".as_ref()), mapped, count(&env::temp_dir())]
}

#[test]
fn many_connections_leave_nothing_behind() {
    let folder = tempfile::tempdir().unwrap();
    // SAFETY: the harness's thread only waits, and there is no other yet.
    unsafe { env::set_var("TMPDIR", folder.path()) };
    let listener = listen_with(&on_host("elm"), "127.0.0.1:0", KEY).unwrap();
    for config in ["elm", "oak"].map(on_host) {
        serve_three(&listener, &config);
        let before = holdings();
        (0..15).for_each(|_| serve_three(&listener, &config));
        // A thread is still listed for a moment after it has been joined.
        let is_back = || holdings().iter().zip(before).all(|(&now, before)| now <= before);
        (0..1000).take_while(|_| !is_back()).for_each(|_| thread::sleep(Duration::from_millis(10)));
        assert!(is_back(), "{before:?} has grown to {:?} with {:?}", holdings(), config.host);
        assert_eq!(holdings()[3], 0);
    }
}
