//! Files that are broken, wrong or too large.

use streamwire_topo::place::ComputeGraph;
use streamwire_topo::{Error, ErrorKind, Topology};

use crate::machines::{NCCL, SERVER, server};

/// Each change is to one place of `clean`, and the error has to be on its line.
fn assert_refused(clean: &str, parse: impl Fn(&str) -> Option<Error>, changes: &[(&str, &str, &str)]) {
    for (old, new, cause) in changes {
        let line = clean[..clean.find(old).expect(old)].matches('\n').count() + 1;
        let error = parse(&clean.replacen(old, new, 1)).expect(new);
        assert!(
            error.line() == Some(line) && error.to_string().contains(cause),
            "{new} on line {line}: {error}"
        );
    }
}

#[test]
fn a_wrong_topology_gives_its_line_and_cause() {
    let parse = |text: &str| Topology::parse(text).err();
    let hwloc = [
        ("<topology version=\"2.0\"", "<topology version=\"4.0\"", "version must be from 1 to 3"),
        ("<info name=\"CPUModel\"", "<info name=CPUModel", "broken XML"),
        ("\"64000000000\"", "\"64 GB\"", "local_memory must be a number"),
        ("allowed_cpuset=\"0x000007ff\"", "allowed_cpuset=\"0-10\"", "must be a mask"),
        (
            "os_index=\"1\" cpuset=\"0x00000f00\" gp_index=\"6\"",
            "os_index=\"0\"",
            "two nodes have the id \"numa0\"",
        ),
        ("\"PU\" os_index=\"9\"", "\"PU\"", "no os_index"),
        ("\"0207 [15b3", "\"net [15b3", "pci_type"),
        (
            "name=\"NVLinkBandwidth\">",
            "name=\"NVLinkBandwidth\"><u64values>1</u64values>",
            "10 values for 3 objects",
        ),
        ("SYSTEM \"hwloc2.dtd\"", "[<!ENTITY a 'b'>]", "entities"),
        ("SYSTEM \"hwloc2.dtd\"", "SYSTEM '<!--' [<!ENTITY a 'b'><!-- -->]", "entities"),
    ];
    assert_refused(SERVER, parse, &hwloc);
    assert_refused(
        NCCL,
        parse,
        &[
            ("16.0 GT/s PCIe", "16 MT/s", "link_speed must be like 16 GT/s"),
            ("count=\"12\"", "count=\"-1\"", "count"),
        ],
    );
    let json = [
        ("\"version\": 1", "\"version\": 2", "reads version 1"),
        ("\"version\": 1", "\"racks\": [], \"version\": 2", "reads version 1"),
        ("\"notes\"", "\"remarks\"", "unknown field `remarks`"),
        ("\"kind\":\"bridge\"", "\"kind\":\"fpga\"", "unknown variant `fpga`"),
        ("\"id\":\"nic1\"", "\"id\":\"nic0\"", "two nodes"),
        ("\"reaches\":[", "\"reaches\":[\"cpu0\",", "not the id of a memory"),
        ("\"to\":\"gpu1\"", "\"to\":\"gpu9\"", "no node has the id \"gpu9\""),
        ("\"bandwidth\":50000000000.0", "\"bandwidth\":0", "a bandwidth is from 1"),
        ("\"bandwidth\":50000000000.0", "\"bandwith\":1", "unknown field `bandwith`"),
        ("\"capacity\":1024000000", "\"capacity\":-1", "not a number of bytes"),
        ("\"numa\":2,", "\"numa\":2,,", "broken JSON"),
    ];
    assert_refused(&server().to_json(), parse, &json);
}

#[test]
fn a_comment_may_speak_of_entities() {
    for tag in ["<!DOCTYPE", "<topology", "</topology"] {
        let text = SERVER.replacen(tag, &format!("<!-- <!ENTITY a 'b'> -->{tag}"), 1);
        assert!(text != SERVER && Topology::parse(&text).unwrap() == server());
    }
}

#[test]
fn a_wrong_compute_graph_gives_its_line_and_cause() {
    let clean = "stage = [\n{name = 'a', work = '1 GFLOP'},\n{name = 'b', work = 2},\n]\nflow = [\n\
        {from = '@host', to = 'a', bytes = '8 GB'},\n{from = 'a', to = 'b', bytes = 12},\n]";
    let changes = [
        ("work = 2", "work = 2, wrok = 1", "unknown field `wrok`"),
        (", work = 2", "", "missing field `work`"),
        ("1 GFLOP", "1 GFLOPS", "unknown unit \"GFLOPS\""),
        ("8 GB", "8 Gb", "unknown unit \"Gb\""),
        ("work = 2", "work = -2", "not a number from 0 up"),
        ("work = 2", "work = 2, split = true, chunks = false", "cannot be split"),
        ("name = 'b'", "name = 'a'", "the name of an earlier one"),
        ("to = 'b'", "to = 'c'", "names \"c\", which is no stage"),
        ("to = 'b'", "to = 'a'", "part of a cycle"),
        ("to = 'a'", "to = '@network'", "no stage at either end"),
        ("bytes = 12", "bytes = 12, item = 8", "not whole items of 8"),
        ("bytes = 12", "bytes = 12, item = 0", "not whole items of 0"),
        ("bytes = 12", "bytes = = 12", ""),
    ];
    assert_refused(clean, |text| ComputeGraph::parse(text).err(), &changes);
}

#[test]
fn an_error_names_its_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("machine.xml");
    let error = || {
        Topology::load(&path)
            .unwrap_err()
            .to_string()
            .strip_prefix(path.to_str().unwrap())
            .unwrap()
            .to_owned()
    };
    assert!(error().starts_with(": cannot read it"));
    for (bytes, expected) in [
        (&b"<system>\n<cpu>\n"[..], ":2: the XML ends"),
        (b"\n\xff", ":2: this is not UTF-8"),
        (b"", ":1: this is neither"),
        (b"<html/>", ":1: the root element"),
    ] {
        std::fs::write(&path, bytes).unwrap();
        assert!(error().starts_with(expected), "{}", error());
    }
    std::fs::File::create(&path).unwrap().set_len(1 << 40).unwrap();
    assert!(error().contains("more than 256 MiB"));
}

#[test]
fn input_past_a_limit_is_refused() {
    let deep = format!("<system>{}{}</system>", "<pci>".repeat(100_000), "</pci>".repeat(100_000));
    let wide = format!("<system><cpu>{}</cpu></system>", "<nic/>".repeat(2000));
    for text in [deep, wide] {
        assert_eq!(Topology::parse(&text).unwrap_err().kind(), ErrorKind::Limit);
    }
    let stages: String = (0..1025).map(|name| format!("[[stage]]\nname = '{name}'\nwork = 1\n")).collect();
    assert_eq!(ComputeGraph::parse(&stages).unwrap_err().kind(), ErrorKind::Limit);
    let nested = "[".repeat(100_000) + &"]".repeat(100_000);
    assert!(Topology::parse(&format!(r#"{{"nodes": [{nested}], "links": []}}"#)).is_err());
    assert!(ComputeGraph::parse(&format!("stage = {nested}")).is_err());
}

#[test]
fn a_damaged_file_is_refused_or_gives_a_usable_graph() {
    let (mut random, mut usable) = (fastrand::Rng::with_seed(3), 0);
    let words = [
        "",
        "0",
        "-1",
        "1e308",
        "NaN",
        "4294967295",
        "0x0",
        "cpu0",
        "gpu0",
        "PU",
        "Package",
        "NUMANode",
        "GPUMemory",
        "OSDev",
        "switch",
        "memory",
    ];
    for clean in [SERVER, NCCL, &server().to_json()] {
        for _ in 0..400 {
            // Every other part is between quotes.
            let mut parts: Vec<_> = clean.split('"').collect();
            for _ in 0..random.usize(1..4) {
                let position = random.usize(..parts.len() - 1) | 1;
                parts[position] = random.choice(words).unwrap();
            }
            if let Ok(topology) = Topology::parse(&parts.join("\"")) {
                assert_eq!(Topology::parse(&topology.to_json()).unwrap(), topology);
                roxmltree::Document::parse(&topology.format("svg").unwrap()).unwrap();
                assert!(topology.seats(3, &[]).iter().flatten().all(|seat| !seat.threads.is_empty()));
                usable += 1;
            }
        }
    }
    assert!(usable > 100);
}
