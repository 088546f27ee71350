//! Text, DOT and SVG.

use roxmltree::Document;
use streamwire_topo::Kind;
use streamwire_topo::place::{ComputeGraph, Flow, Stage};

use crate::machines::{GB, Sketch, server, sixteen_gpus};

fn texts(svg: &str) -> Vec<String> {
    let document = Document::parse(svg).unwrap();
    let known = ["svg", "style", "rect", "title", "text", "polyline", "circle"];
    assert!(
        document
            .descendants()
            .filter(|node| node.is_element())
            .all(|node| known.contains(&node.tag_name().name()))
    );
    document
        .descendants()
        .filter(|node| node.has_tag_name("text"))
        .map(|node| node.text().unwrap().into())
        .collect()
}

#[test]
fn names_stay_text() {
    let name = "<script>&lt;\"\\N\u{1b}\n]]>";
    let shown = name.replace(char::is_control, "\u{fffd}");
    let machine = Sketch::with_gpus(&[]).gpu(name, "cpu", GB, 1e12).build();
    assert!(texts(&machine.format("svg").unwrap()).contains(&shown));
    assert!(machine.to_string().contains(&shown));
    assert!(
        machine.format("dot").unwrap().contains("[label=\"<script>&amp;lt;\\\"\\\\N\u{fffd}\u{fffd}]]>\\n"),
        "{}",
        machine.format("dot").unwrap()
    );

    let graph = ComputeGraph::new(name).stage(Stage::new(name, 1e12)).flow(Flow::new("@host", name, 8));
    let plan = machine.place(&[graph]).unwrap();
    assert_eq!(
        texts(&plan.format(&machine, "svg").unwrap()).iter().filter(|text| **text == shown).count(),
        2
    );
    assert!(!plan.to_string().contains('\u{1b}'));
}

#[test]
fn sixteen_gpus_fit_a_page_without_overlap() {
    let (machine, svg) = (sixteen_gpus(), sixteen_gpus().format("svg").unwrap());
    let texts = texts(&svg);
    assert!(machine.nodes().iter().all(|node| node.kind == Kind::Switch || texts.contains(&node.id)));
    assert_eq!(texts.iter().filter(|text| *text == "6 × 25 GB/s").count(), 16);

    let document = Document::parse(&svg).unwrap();
    let sides = |node: roxmltree::Node| {
        ["x", "y", "width", "height"]
            .map(|name| node.attribute(name).map_or(0.0, |text| text.parse().unwrap()))
    };
    let all: Vec<[f64; 4]> =
        document.descendants().filter(|node| node.has_tag_name("rect")).map(sides).collect();
    let (page, boxes) = all.split_first().unwrap();
    assert!(page[2] < 1400.0 && page[3] < 1100.0, "{page:?}");
    for (position, a) in boxes.iter().enumerate() {
        assert!(a[0] + a[2] <= page[2] && a[1] + a[3] <= page[3]);
        let is_apart = |b: &[f64; 4]| {
            [0, 1].iter().any(|&axis| a[axis] + a[axis + 2] < b[axis] || b[axis] + b[axis + 2] < a[axis])
        };
        assert!(boxes[..position].iter().all(is_apart), "{a:?}");
    }
}

#[test]
fn a_full_mesh_is_one_rail() {
    let mut sketch = Sketch::with_gpus(&[GB; 16]);
    (0..16).for_each(|a| {
        (0..a).for_each(|b| _ = sketch.link(&format!("gpu{a}"), &format!("gpu{b}"), "nvlink", 50e9))
    });
    let texts = texts(&sketch.build().format("svg").unwrap());
    assert_eq!(
        texts.iter().filter(|text| text.contains("50 GB/s")).collect::<Vec<_>>(),
        ["all to all, 50 GB/s"]
    );
}

#[test]
fn the_outline_says_where_figures_come_from() {
    let text = server().to_string();
    for line in [
        "server: 2 CPUs, 3 GPUs, 2 NICs, 6 memories",
        "\n    gpu0 [pcie 32 GB/s]  Example GPU",
        "\n    nic0 [pcie ~15.8 GB/s]",
        "gpu1 [nvlink 50 GB/s]  gpu2",
    ] {
        assert!(text.contains(line), "{line:?} is not in:\n{text}");
    }
}

#[test]
fn a_picture_takes_time_in_proportion_to_its_graph() {
    let seconds = |count: usize| {
        let (mut sketch, id) = (Sketch::with_gpus(&[]), |number: usize| format!("nic{}", number % count));
        for number in 0..count {
            sketch.node(serde_json::json!({"id": id(number), "kind": "nic"})).link(
                "cpu",
                &id(number),
                "pcie",
                16e9,
            );
            (1..3).for_each(|step| _ = sketch.link(&id(number), &id(number + step), "network", 50e9));
        }
        let machine = sketch.build();
        let once = |_| {
            let start = std::time::Instant::now();
            assert!(machine.format("svg").unwrap().contains("more groups of links are not drawn"));
            start.elapsed().as_secs_f64()
        };
        (0..3).map(once).fold(f64::MAX, f64::min)
    };
    let (small, large) = (seconds(500), seconds(20_000));
    assert!(large < 5.0 * 40.0 * small, "{small} s, and {large} s for 40 times the size");
}
