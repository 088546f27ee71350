//! `streamwire topo`, `streamwire place`, and how `streamwire run` seats its ranks.

mod support;

use std::fs;

use serde_json::{Value, json};
use support::Scene;

const SERVER: &str = include_str!("../../streamwire-topo/tests/samples/server.xml");
const SEARCH: &str = include_str!("../../../examples/search.toml");

/// It has `server.xml`, with three GPUs, and `search.toml`.
fn scene() -> Scene {
    let scene = Scene::new();
    fs::write(scene.path().join("server.xml"), SERVER).unwrap();
    fs::write(scene.path().join("search.toml"), SEARCH).unwrap();
    scene
}

fn list<'a>(value: &'a Value, key: &str) -> impl Iterator<Item = &'a Value> {
    value[key].as_array().unwrap().iter()
}

fn count(graph: &Value, kind: &str) -> usize {
    list(graph, "nodes").filter(|node| node["kind"] == kind).count()
}

#[test]
fn the_json_has_nodes_and_links_and_reads_back() {
    let scene = scene();
    let text = scene.start("@ topo --input server.xml --format json").ends(0, &[]);
    let graph: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(["cpu", "gpu", "nic"].map(|kind| count(&graph, kind)), [2, 3, 2]);
    let is_node = |id: &Value| list(&graph, "nodes").any(|node| node["id"] == *id);
    for link in list(&graph, "links") {
        assert!(is_node(&link["from"]) && is_node(&link["to"]) && link["bandwidth"].as_f64().unwrap() > 1e8);
    }
    fs::write(scene.path().join("saved.json"), &text).unwrap();
    assert_eq!(scene.start("@ topo --input saved.json --format json").ends(0, &[]), text);

    let cluster = scene.start("@ topo --input server.xml --input saved.json --format json").report();
    assert_eq!(["gpu", "switch"].map(|kind| count(&cluster, kind)), [6, 1]);
}

#[test]
fn every_format_shows_the_gpus() {
    for (line, start) in [
        ("topo", "2 CPUs, 3 GPUs"),
        ("topo --format dot", "digraph"),
        ("topo --format svg", "<svg"),
        ("place search.toml", "Predicted time"),
        ("place search.toml --format svg", "<svg"),
    ] {
        let text = scene().start(&format!("@ {line} --input server.xml")).ends(0, &[]);
        assert!(text.lines().next().unwrap().contains(start) && text.contains("gpu2"), "{line}: {text}");
    }
}

#[test]
fn without_hwloc_the_machine_is_flat_and_can_be_measured() {
    let graph = scene().start("STREAMWIRE_HWLOC_LIBRARY=absent.so @ topo --measure --format json").report();
    assert_eq!(count(&graph, "cpu"), 1);
    assert!(graph["notes"][0].as_str().unwrap().contains("absent.so"), "{graph}");
    assert!(list(&graph, "links").any(|link| link["bandwidth_source"] == "measured"), "{graph}");
}

#[test]
fn a_plan_has_devices_memories_routes_and_reasons() {
    let plan = scene().start("@ place search.toml search.toml --input server.xml --format json").report();
    assert!(plan["time"].as_f64().unwrap() > 0.0 && list(&plan, "graphs").count() == 2);
    let (graph, load) = (&plan["graphs"][0], &plan["graphs"][0]["lanes"][0]["transfers"][0]);
    let gpu = graph["stages"][0]["devices"][0].as_str().unwrap();
    assert!(
        gpu.starts_with("gpu")
            && list(graph, "stages").all(|stage| stage["why"].as_str().unwrap().ends_with('.'))
    );
    assert_eq!(load["target"]["memory"], format!("{gpu}.mem"));
    assert_eq!(list(load, "route").last(), Some(&load["target"]["memory"]));
}

#[test]
fn a_wrong_file_gives_its_name_line_and_cause() {
    let scene = scene();
    let line_of = |text: &str, part: &str| text[..text.find(part).unwrap()].matches('\n').count() + 1;
    for (old, new, cause) in [
        ("work = 1000", "wrok = 1000", "unknown field `wrok`"),
        ("bytes = \"8 GB\"", "bytes = \"8 Gb\"", "unknown unit \"Gb\""),
        ("[[flow]]\nfrom = \"B\"", "[[flow]]\nfrom = \"D\"", "\"D\", which is no stage"),
    ] {
        fs::write(scene.path().join("wrong.toml"), SEARCH.replacen(old, new, 1)).unwrap();
        let place = format!("wrong.toml:{}: ", line_of(SEARCH, old));
        assert_eq!(scene.start("@ place wrong.toml --input server.xml").ends(1, &[&place, cause]), "");
    }
    fs::write(scene.path().join("cut.xml"), &SERVER[..SERVER.find("<object type=\"PCIDev\"").unwrap()])
        .unwrap();
    scene.start("@ topo --input cut.xml").ends(1, &["cut.xml:", "ends before"]);
    scene.start("@ run -n 1 --dry-run --input absent.xml").ends(125, &["absent.xml"]);
    fs::write(scene.path().join("fp4.toml"), SEARCH.replace("[\"gpu\"]", "[\"fp4\"]")).unwrap();
    scene.start("@ place fp4.toml --input server.xml").ends(1, &["\"A\" requires the feature \"fp4\""]);
}

#[test]
fn a_dry_run_seats_the_ranks_and_starts_nothing() {
    let scene = scene();
    let seats = scene.start("@ run -n 4 --dry-run --input server.xml --json -- touch started").report();
    let pairs: Value =
        seats.as_array().unwrap().iter().map(|seat| json!([seat["gpu"], seat["cpu"]])).collect();
    assert_eq!(pairs, json!([["gpu0", "cpu0"], ["gpu1", "cpu0"], ["gpu2", "cpu1"], ["gpu0", "cpu0"]]));
    assert!(!scene.path().join("started").exists());
    let table = scene.start("@ run -n 1 --dry-run --input server.xml").ends(0, &[]);
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!([row[1], row[2], row[4], row[6]], ["gpu0", "cpu0", "numa0", "(mlx5_0)"]);
}

#[test]
fn ranks_run_on_the_cores_that_a_dry_run_shows() {
    let scene = scene();
    let cores = |options: &str| {
        let script = "echo $R $(grep Cpus_allowed_list /proc/self/status)";
        let text = scene.start_script(&format!("@ run -n 2 {options}"), script).ends(0, &[]);
        let mut lines: Vec<_> = text.lines().collect();
        lines.sort_unstable();
        lines.iter().map(|line| line.rsplit(' ').next().unwrap().to_owned()).collect::<Vec<_>>()
    };
    let table = scene.start("@ run -n 2 --dry-run").ends(0, &[]);
    let shown: Vec<_> =
        table.lines().skip(1).take(2).map(|row| row.split_whitespace().nth(3).unwrap()).collect();
    assert_eq!(cores(""), shown);

    let status = fs::read_to_string("/proc/self/status").unwrap();
    let own = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap().trim();
    assert_eq!(cores("--no-bind"), [own; 2]);
}
