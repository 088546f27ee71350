//! Keeps `include/streamwire_topo.h` in step with the sources.

use std::path::Path;
use std::{env, fs};

#[test]
fn the_committed_topology_header_is_current() {
    let (home, mut generated) = (Path::new(env!("CARGO_MANIFEST_DIR")), Vec::new());
    let config = cbindgen::Config::from_file(home.join("cbindgen-topo.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(home.join("src/topo/mod.rs"));
    builder.generate().unwrap().write(&mut generated);

    let header = home.join("../../include/streamwire_topo.h");
    if env::var_os("STREAMWIRE_TEST_WRITE_HEADER").is_some() {
        fs::write(&header, &generated).unwrap();
    }
    assert!(
        fs::read(&header).unwrap() == generated,
        "include/streamwire_topo.h is stale: run scripts/header"
    );
}
